// The search for the step and offset that fit a group of values best:
//
//   value = step x level + offset
//
// Four groups are searched at once, one in each lane of a vector. No sum crosses lanes and every
// operation is exactly rounded, so the result is the same on any processor.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <span>

#include "formats/blocks.h"

namespace lockstep::search {

inline constexpr int kLanes = 4;
using Lanes [[gnu::vector_size(4 * kLanes)]] = float;
using IntegerLanes [[gnu::vector_size(4 * kLanes)]] = int32_t;

inline Lanes all(float value) { return Lanes{} + value; }
#ifdef __SSE__
// Exactly the definitions below, of which GCC makes four instructions if `b` is a constant.
inline Lanes lesser(Lanes a, Lanes b) { return __builtin_ia32_minps(a, b); }
inline Lanes greater(Lanes a, Lanes b) { return __builtin_ia32_maxps(a, b); }
#else
inline Lanes lesser(Lanes a, Lanes b) { return a < b ? a : b; }
inline Lanes greater(Lanes a, Lanes b) { return a > b ? a : b; }
#endif
inline Lanes clamp(Lanes x, float low, float high) {
  return lesser(greater(x, all(low)), all(high));
}
inline IntegerLanes truncate(Lanes x) { return __builtin_convertvector(x, IntegerLanes); }
// To the nearest integer, for magnitudes up to 2^22.
inline Lanes round(Lanes x) { return (x + 0x1.8p23F) - 0x1.8p23F; }
// Zero where `x` is far below what FP16 holds.
inline Lanes reciprocal(Lanes x) { return greater(x, -x) < 0x1p-40F ? Lanes{} : 1 / x; }

// A set of levels gives the one nearest to a number, and its code.
template <int Low, int High>
struct Integers {
  static constexpr int kLow = Low, kHigh = High;

  static Lanes level(Lanes x) { return round(clamp(x, Low, High)); }
  static IntegerLanes code(Lanes x) { return truncate(level(x)) - Low; }
};

// IQ4's levels are integers, so the nearest changes only at multiples of one half. The tables have
// a cell for each half unit from -128 to 128.
struct Iq4Tables {
  static constexpr int kCells = 512;
  int32_t codes[kCells] = {};
  float levels[kCells] = {};

  constexpr Iq4Tables() {
    int code = 0;
    for (int cell = 0; cell < kCells; ++cell) {
      if (code < 15 && cell - kCells / 2 >= iq4_level(code) + iq4_level(code + 1)) ++code;
      codes[cell] = code;
      levels[cell] = iq4_level(code);
    }
  }
};

class Iq4Levels {
 public:
  static Lanes level(Lanes x) { return look_up<Lanes>(kTables.levels, x); }
  static IntegerLanes code(Lanes x) { return look_up<IntegerLanes>(kTables.codes, x); }

 private:
  static constexpr Iq4Tables kTables{};

  template <class Result>
  static Result look_up(const auto& table, Lanes x) {
    constexpr float kCells = Iq4Tables::kCells;
    const auto cell = std::bit_cast<std::array<uint32_t, kLanes>>(
        truncate(clamp(x + x + kCells / 2, 0, kCells - 1)));
    return Result{table[cell[0]], table[cell[1]], table[cell[2]], table[cell[3]]};
  }
};

struct Fit {
  Lanes step = {};
  Lanes offset = {};
  Lanes error = all(std::numeric_limits<float>::infinity());  // weighted and squared

  // Takes the lanes in which `other` is better, and returns their mask.
  IntegerLanes improve(const Fit& other) {
    const IntegerLanes better = other.error < error;
    step = better ? other.step : step;
    offset = better ? other.offset : offset;
    error = better ? other.error : error;
    return better;
  }
};

// Four consecutive groups of `Size` values.
template <int Size, class Levels>
class Groups {
 public:
  // `importance` is null, or from 0 to 1 for each value. Errors in a group's large values count
  // more, by up to 1 + `emphasis` times: least squares alone clips them and shrinks the matrix.
  void load(const float* values, const float* importance, float emphasis) {
    low_ = high_ = transposed(values, 0);
    for (int i = 0; i < Size; ++i) {
      values_[i] = transposed(values, i);
      low_ = lesser(low_, values_[i]);
      high_ = greater(high_, values_[i]);
    }
    const Lanes inverse = reciprocal(extreme());
    for (int i = 0; i < Size; ++i) {
      const Lanes share = values_[i] * inverse;
      weights_[i] = 1 + emphasis * share * share;
      if (importance != nullptr) weights_[i] *= transposed(importance, i);
    }
  }

  // The error has many local minima in the step. Each start is a level at which to put the
  // extreme value; the best of them is refined.
  Fit search_step(std::span<const float> starts) const {
    Fit best;
    for (const float start : starts) best.improve(refit_step(extreme() * (1 / start)));
    best.improve(refit_step(best.step));
    return best;
  }

  // The starts put the least and the greatest value beyond the outermost levels by each pair of
  // `margins`, in steps. The offset is at most `max_offset`.
  Fit search_step_and_offset(std::span<const float> margins, float max_offset) const {
    const Lanes low = lesser(low_, all(max_offset));
    Fit best;
    for (const float below : margins) {
      for (const float above : margins) {
        const Lanes step = (high_ - low) * (1 / (Levels::kHigh + below + above));
        best.improve(refit_both(step, low + below * step, max_offset));
      }
    }
    for (int i = 0; i < kRefinements; ++i) {
      best.improve(refit_both(best.step, best.offset, max_offset));
    }
    return best;
  }

  Fit evaluate(Lanes step, Lanes offset) const {
    return {step, offset, sum(step, offset).residual_squares};
  }

  void write_codes(const Fit& fit, uint8_t* codes) const {
    const Lanes inverse = reciprocal(fit.step);
    for (int i = 0; i < Size; ++i) {
      const IntegerLanes code = Levels::code((values_[i] - fit.offset) * inverse);
      codes[i] = code[0];
      codes[Size + i] = code[1];
      codes[2 * Size + i] = code[2];
      codes[3 * Size + i] = code[3];
    }
  }

 private:
  static constexpr int kRefinements = 3;

  // All are weighted. Sums of the residuals keep digits that sums of the values would cancel.
  struct Sums {
    Lanes weights, levels, residuals, level_squares, products, residual_squares;
  };

  static Lanes transposed(const float* from, int i) {
    return Lanes{from[i], from[Size + i], from[2 * Size + i], from[3 * Size + i]};
  }

  // The value of the largest magnitude, with its sign.
  Lanes extreme() const { return -low_ > high_ ? low_ : high_; }

  // Inlined, so that a caller pays only for the sums that it reads.
  [[gnu::always_inline]] Sums sum(Lanes step, Lanes offset) const {
    const Lanes inverse = reciprocal(step);
    Sums sums{};
    for (int i = 0; i < Size; ++i) {
      const Lanes value = values_[i] - offset;
      const Lanes level = Levels::level(value * inverse);
      const Lanes residual = value - step * level;
      const Lanes weighted_level = weights_[i] * level;
      const Lanes weighted_residual = weights_[i] * residual;
      sums.weights += weights_[i];
      sums.levels += weighted_level;
      sums.residuals += weighted_residual;
      sums.level_squares += weighted_level * level;
      sums.products += weighted_level * residual;
      sums.residual_squares += weighted_residual * residual;
    }
    return sums;
  }

  // These round the values to the levels, and return the least-squares fit of those levels.

  Fit refit_step(Lanes step) const {
    const Sums sums = sum(step, Lanes{});
    const Lanes change = sums.products * reciprocal(sums.level_squares);
    return {step + change, Lanes{}, sums.residual_squares - change * sums.products};
  }

  Fit refit_both(Lanes step, Lanes offset, float max_offset) const {
    const Sums s = sum(step, offset);
    const Lanes determinant = s.weights * s.level_squares - s.levels * s.levels;
    const Lanes solved = (s.level_squares * s.residuals - s.levels * s.products) / determinant;
    // Where the weight lies on one level, that says nothing of the offset.
    const Lanes wanted = determinant > 0x1p-12F * s.weights * s.level_squares ? solved : Lanes{};
    const Lanes shift = lesser(wanted, max_offset - offset);
    const Lanes products = s.products - shift * s.levels;
    const Lanes change = products * reciprocal(s.level_squares);
    return {step + change, offset + shift,
            s.residual_squares + shift * (shift * s.weights - 2 * s.residuals) - change * products};
  }

  Lanes values_[Size], weights_[Size];
  Lanes low_, high_;
};

}  // namespace lockstep::search
