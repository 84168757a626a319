#include "server/turns.h"

#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <utility>

namespace lockstep::server {
namespace {

// Its client leaves if a wait would block once `meanwhile` has run.
class Visitor final : public Exchange {
 public:
  explicit Visitor(Turns& turns, size_t bytes = Turns::kMaxSmallBytes + 1)
      : ending(std::in_place, turns, *this), body_(bytes, ' ') {}

  std::string_view method() const override { return "POST"; }
  std::string_view path() const override { return "/"; }
  std::optional<std::string_view> header(std::string_view /*name*/) const override { return {}; }
  std::string_view body() const override { return body_; }
  void respond(int /*status*/, std::string_view /*type*/, std::string /*body*/) override {}
  void open_event_stream() override {}
  void send_event(std::string_view /*name*/, std::string_view /*data*/) override {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (meanwhile) meanwhile();
    if (!std::exchange(woken_, false)) throw ClientGone();
    return true;
  }

  std::function<void()> waker() override {
    return [this] { woken_ = true; };
  }

  std::optional<Turns::Ending> ending;
  std::function<void()> meanwhile;

 private:
  std::string body_;
  bool woken_ = false;
};

TEST(TurnsTest, OnlyAThirdLargeBodyWaitsAndOnlyUntilATurnEnds) {
  Turns turns;
  Visitor first(turns);
  Visitor second(turns);
  Visitor small(turns, Turns::kMaxSmallBytes);
  for (Visitor* visitor : {&first, &second, &small}) turns.await(*visitor);
  {
    Visitor impatient(turns);
    EXPECT_THROW(turns.await(impatient), ClientGone);
  }
  Visitor patient(turns);
  patient.meanwhile = [&] { first.ending.reset(); };
  turns.await(patient);
  EXPECT_FALSE(first.ending);

  Visitor late(turns);
  EXPECT_THROW(turns.await(late), ClientGone);
}

}  // namespace
}  // namespace lockstep::server
