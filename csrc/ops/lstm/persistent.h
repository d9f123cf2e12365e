// The host side of the persistent LSTM kernels: whether they support a layer, and their launch.
#pragma once

#include "ops/lstm/recurrence.h"
#include "params/lstm_plan.h"

namespace torch_ext {

struct PersistentChoice {
  std::optional<LstmPlan> plan;
  std::string reason;  // why there is no plan, for the log
};

PersistentChoice plan_persistent(const Call& call, const LstmShape& shape, int64_t steps,
                                 bool has_projection);

void run_persistent(Call& call, const LstmBatch& batch, const LstmPlan& plan,
                    std::span<const LstmDirection> directions);
void run_persistent(Call& call, const LstmBatch& batch, const LstmPlan& plan,
                    std::span<const LstmDirectionGradients> directions);

}  // namespace torch_ext
