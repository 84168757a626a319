// What the program cannot be made to show from outside: a device that fails.
#include <curl/curl.h>

#include <functional>
#include <future>
#include <latch>
#include <string>

#include "backends/cpu/device.h"
#include "engine/support.h"
#include "engine/wrappers.h"
#include "server/server.h"

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;

struct Response {
  CURLcode outcome = CURLE_OK;
  std::string text;  // with the headers
  std::function<void()> on_first_bytes;
};

size_t receive(char* bytes, size_t /*size*/, size_t count, Response* response) {
  if (response->text.empty() && response->on_first_bytes) response->on_first_bytes();
  response->text.append(bytes, count);
  return count;
}

Response post(int port, const char* path, const char* body, std::function<void()> on_first_bytes) {
  Response response{.on_first_bytes = std::move(on_first_bytes)};
  CURL* curl = curl_easy_init();
  curl_easy_setopt(curl, CURLOPT_URL, fmt::format("http://127.0.0.1:{}{}", port, path).c_str());
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
  curl_easy_setopt(curl, CURLOPT_HEADER, 1L);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &response);
  response.outcome = curl_easy_perform(curl);
  curl_easy_cleanup(curl);
  return response;
}

TEST(ServerTest, ADeviceFaultFailsTheOpenRequestsAndThenTheServer) {
  constexpr char kCause[] = "the card fell off the bus";
  std::latch stepping(1);
  std::latch both_open(1);
  const auto cpu = cpu::open_device({.threads = 1});
  WatchedDevice device(*cpu, [&] {
    stepping.count_down();
    both_open.wait();
    fail("{}", kCause);
  });
  const auto checkpoint = pocket_gguf();
  const ChatModel chat(*checkpoint);
  Engine engine(device, *checkpoint, {.context = 256});
  server::HttpServer http({.address = "127.0.0.1",
                           .limits = {.body_bytes = 1024, .connections = 2, .idle_timeout = 60s},
                           .drain_timeout = 60s});
  auto serving = std::async(std::launch::async, [&] {
    server::run_server(http, engine, chat, {.model_name = "pocket", .queue = 1});
  });

  auto running = std::async(std::launch::async, [&] {
    return post(http.port(), "/v1/completions", R"({"prompt": "Hello"})", {});
  });
  stepping.wait();
  const Response queued =
      post(http.port(), "/v1/messages",
           R"({"max_tokens": 4, "stream": true, "messages": [{"role": "user", "content": "Hi"}]})",
           [&] { both_open.count_down(); });

  EXPECT_EQ(queued.outcome, CURLE_OK);
  EXPECT_THAT(queued.text,
              AllOf(HasSubstr("event: error"), HasSubstr("api_error"), HasSubstr(kCause)));
  EXPECT_THAT(running.get().text, AllOf(HasSubstr("HTTP/1.1 500"), HasSubstr(kCause)));
  EXPECT_THAT([&] { serving.get(); }, fails_with(kCause));
}

}  // namespace
}  // namespace lockstep::testing
