// Gives a backward kernel a row of each gradient for each of its items, and then adds up the
// rows of whatever the items share.
#pragma once

#include "ops/call.h"

namespace uapml {

template <class T>
class Gradients {
 public:
  Gradients(Call& call, int items) : call_(call) { sums.tasks = items; }

  SumTasks<T> sums{};

  // Points `rows` at the gradient of `input`, which is the call's next argument or None.
  void take(Matrix<T>& rows, const Argument& input, Index columns) {
    const Argument& gradient = call_.next();
    if (!gradient) return;
    call_.require(bool(input), "an input for each gradient");
    if (sums.tasks == 1 || input.size != columns) {
      rows = call_.matrix<T>(gradient, sums.tasks, columns);
      return;
    }
    auto& sum = sums.sums[sums.sum_count++];
    sum = {{}, call_.matrix<T>(gradient, 1, columns).data, columns};
    temporary(rows, sum.rows, sums.tasks, columns);
  }

  // Memory that the backward kernel writes and SumTasks reads.
  void temporary(Matrix<T>& written, Matrix<const T>& read, Index rows, Index columns) {
    temporaries_.push_back({&written, &read, rows, columns});
  }

  // `problem` holds the matrices that were passed above.
  template <class Problem>
  void run(Problem& problem) {
    call_.workspace([&](Arena& arena) {
      for (const Temporary& t : temporaries_) {
        *t.read = *t.written = arena.matrix<T>(t.rows, t.columns);
      }
    });
    run_on_device(problem, call_.context);
    run_on_device(sums, call_.context);
  }

 private:
  struct Temporary {
    Matrix<T>* written;
    Matrix<const T>* read;
    Index rows, columns;
  };

  Call& call_;
  std::vector<Temporary> temporaries_;
};

}  // namespace uapml
