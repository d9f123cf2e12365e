// The tile table of the fused attention kernels: every size that depends on the head dimension, the
// pass or the matrix unit. tools/sweep.py times the other values of the macros.
#pragma once

#include <iterator>

#include "params/matrix_unit.h"

#ifndef TORCH_EXT_TUNE_ATTENTION_FORWARD_MMA_QUERIES
#define TORCH_EXT_TUNE_ATTENTION_FORWARD_MMA_QUERIES 128  // sweep: 64
#endif
#ifndef TORCH_EXT_TUNE_ATTENTION_FORWARD_MMA_WARP_ROWS
#define TORCH_EXT_TUNE_ATTENTION_FORWARD_MMA_WARP_ROWS 32  // sweep: 16
#endif
#ifndef TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_KEYS
#define TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_KEYS 128  // sweep: 64
#endif
#ifndef TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_STAGES
#define TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_STAGES 2  // sweep: 3 4
#endif
#ifndef TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_PING_PONG
#define TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_PING_PONG 0  // sweep: 1
#endif
#ifndef TORCH_EXT_TUNE_ATTENTION_BACKWARD_MMA_KEYS
#define TORCH_EXT_TUNE_ATTENTION_BACKWARD_MMA_KEYS 128  // sweep: 64
#endif
#ifndef TORCH_EXT_TUNE_ATTENTION_BACKWARD_WGMMA_STAGES
#define TORCH_EXT_TUNE_ATTENTION_BACKWARD_WGMMA_STAGES 2  // sweep: 3 4
#endif

namespace torch_ext {

enum class AttentionPass { Forward, Backward };

// The host pads and allocates by these three alone, so they hold for the whole table.
constexpr int kMinTileRows = 64, kMaxTileKeys = 128, kBackwardTileQueries = 64;

// The sizes of one kernel.
struct TileConfig {
  int queries, keys;             // of a tile of scores: FlashAttention's kBlockM and kBlockN
  int query_stages, key_stages;  // tiles of Q (and dO), and of K and V, in shared memory
  int warp_rows = 16;            // of a warp's scores: queries in forward, and keys in backward
  int mask_cols;                 // columns of a full mask that a warp has in flight at a time
  int sub_tile_queries = 0;      // backward on mma.sync: queries whose scores fit in registers
  int producer_registers = 0;    // wgmma: of each producer thread; the consumers get the rest
  bool ping_pong = false;        // forward on wgmma: the consumers start their GEMMs alternately
};

// The four kernels for heads of up to `head_dim`, which are padded to that with zeros.
struct TileTableRow {
  int head_dim;
  TileConfig forward_mma, forward_wgmma, backward_mma, backward_wgmma;
};

// In order of head_dim. Larger heads have larger accumulators, which leave fewer registers for all
// else. The mma.sync kernels fit the 99 KB of shared memory that the smaller GPUs have.
constexpr TileTableRow kTileTable[] = {
    {.head_dim = 64,
     .forward_mma = {.queries = TORCH_EXT_TUNE_ATTENTION_FORWARD_MMA_QUERIES,
                     .keys = 64,
                     .query_stages = 1,
                     .key_stages = 2,
                     .warp_rows = TORCH_EXT_TUNE_ATTENTION_FORWARD_MMA_WARP_ROWS,
                     .mask_cols = 64},
     .forward_wgmma = {.queries = 128,
                       .keys = TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_KEYS,
                       .query_stages = TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_STAGES,
                       .key_stages = TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_STAGES,
                       .mask_cols = 64,
                       .producer_registers = 56,
                       .ping_pong = TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_PING_PONG != 0},
     .backward_mma = {.queries = kBackwardTileQueries,
                      .keys = TORCH_EXT_TUNE_ATTENTION_BACKWARD_MMA_KEYS,
                      .query_stages = 2,
                      .key_stages = 1,
                      .mask_cols = 64,
                      .sub_tile_queries = 64},
     .backward_wgmma = {.queries = kBackwardTileQueries,
                        .keys = 128,
                        .query_stages = TORCH_EXT_TUNE_ATTENTION_BACKWARD_WGMMA_STAGES,
                        .key_stages = 2,
                        .mask_cols = 64,
                        .producer_registers = 56}},
    {.head_dim = 128,
     .forward_mma = {.queries = TORCH_EXT_TUNE_ATTENTION_FORWARD_MMA_QUERIES,
                     .keys = 64,
                     .query_stages = 1,
                     .key_stages = 2,
                     .mask_cols = 32},
     .forward_wgmma = {.queries = 128,
                       .keys = TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_KEYS,
                       .query_stages = 2,
                       .key_stages = 2,
                       .mask_cols = 32,
                       .producer_registers = 40,
                       .ping_pong = TORCH_EXT_TUNE_ATTENTION_FORWARD_WGMMA_PING_PONG != 0},
     .backward_mma = {.queries = kBackwardTileQueries,
                      .keys = 64,
                      .query_stages = 1,
                      .key_stages = 1,
                      .mask_cols = 16,
                      .sub_tile_queries = 32},
     .backward_wgmma = {.queries = kBackwardTileQueries,
                        .keys = 128,
                        .query_stages = 2,
                        .key_stages = 1,
                        .mask_cols = 16,
                        .producer_registers = 40}},
};

constexpr int kMaxHeadDim = std::rbegin(kTileTable)->head_dim;

// The first row that holds heads of this size, which is at most kMaxHeadDim.
constexpr TileTableRow tile_table_row(int head_dim) {
  for (const TileTableRow& row : kTileTable) {
    if (head_dim <= row.head_dim) return row;
  }
  return {};
}

constexpr TileConfig tile_config(AttentionPass pass, MatrixUnit unit, int head_dim) {
  const TileTableRow row = tile_table_row(head_dim);
  const bool is_wgmma = unit == MatrixUnit::Wgmma;
  if (pass == AttentionPass::Forward) return is_wgmma ? row.forward_wgmma : row.forward_mma;
  return is_wgmma ? row.backward_wgmma : row.backward_mma;
}

// One entry of the table as a type, which is how kernels pass it on.
template <AttentionPass kPass, MatrixUnit kUnit, int kDim>
class AttentionTiles {
  static constexpr TileConfig kConfig = tile_config(kPass, kUnit, kDim);
  static_assert(kMaxTileKeys % kConfig.keys == 0);
  static_assert(kConfig.queries >= kMinTileRows && kConfig.keys >= kMinTileRows);
  static_assert(kPass == AttentionPass::Forward || kConfig.queries == kBackwardTileQueries);

 public:
  static constexpr bool kIsBackward = kPass == AttentionPass::Backward;
  static constexpr int kHeadDim = kDim;
  static constexpr int kQueries = kConfig.queries, kKeys = kConfig.keys;
  static constexpr int kQueryStages = kConfig.query_stages, kKeyStages = kConfig.key_stages;
  static constexpr int kWarpRows = kConfig.warp_rows;
  // The warps that compute. wgmma adds a producer warpgroup.
  static constexpr int kWarps = (kIsBackward ? kKeys : kQueries) / kWarpRows;
  static constexpr int kMaskCols = kConfig.mask_cols;
  static constexpr int kSubTileQueries = kConfig.sub_tile_queries;
  static constexpr int kProducerRegisters = kConfig.producer_registers;
  static constexpr bool kPingPong = kConfig.ping_pong;
};

}  // namespace torch_ext
