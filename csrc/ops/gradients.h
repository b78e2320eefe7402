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
    const int rows = most(sums.tasks, sums.outers[0].count);
    // Pieces multiply the strides of the outer products, which have to stay below 4 GB.
    const bool narrow = most(sums.outer_rows, sums.outer_columns) < 1 << 20;
    if (call_.context.device >= 0 && rows > 2 * kPieceRows && narrow) {
      sums.pieces = least(rows / kPieceRows, 2 * kPieceRows);
    }
    SumTasks<T> of_pieces{sums.pieces};
    if (sums.pieces > 1) redirect_to(of_pieces);
    call_.workspace([&](Arena& arena) {
      for (const Temporary& t : temporaries_) {
        *t.read = *t.written = arena.matrix<T>(t.rows, t.columns);
      }
    });
    for (int i = 0; i < of_pieces.sum_count; ++i) {
      *redirected_[i] = partial_[i].data;
      of_pieces.sums[i].rows.stride = of_pieces.sums[i].size;
    }
    run_on_device(problem, call_.context);
    run_on_device(sums, call_.context);
    if (sums.pieces > 1) run_on_device(of_pieces, call_.context);
  }

 private:
  // A GPU has far more processors than there are slabs, so it adds many rows in two passes.
  static constexpr int kPieceRows = 32;

  // Makes `second` add up the pieces into the results, which `sums` then no longer writes.
  void redirect_to(SumTasks<T>& second) {
    const auto redirect = [&](T*& out, Index size) {
      const int i = second.sum_count++;
      second.sums[i] = {{}, out, size};
      redirected_[i] = &out;
      temporary(partial_[i], second.sums[i].rows, 1, sums.pieces * size);
    };
    for (int i = 0; i < sums.sum_count; ++i) redirect(sums.sums[i].out, sums.sums[i].size);
    if (sums.outer_sum) redirect(sums.outer_sum.data, Index(sums.outer_rows) * sums.outer_columns);
  }

  struct Temporary {
    Matrix<T>* written;
    Matrix<const T>* read;
    Index rows, columns;
  };

  Call& call_;
  std::vector<Temporary> temporaries_;
  T** redirected_[SumTasks<T>::kSums];
  Matrix<T> partial_[SumTasks<T>::kSums];
};

}  // namespace uapml
