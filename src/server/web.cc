#include "server/web.h"

#include <algorithm>
#include <string>

#include "base/letter_case.h"

namespace lockstep::server {
namespace {

constexpr WebFile kFiles[] = {
#include "web_files.inc"
};

constexpr std::string_view kFolder = "/web/";
constexpr std::string_view kPage = "index.html";

// The page may load its own files and call its own server. No string can become markup or code.
constexpr std::string_view kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

const WebFile* named(std::string_view name) {
  const WebFile* found = std::ranges::find(kFiles, name, &WebFile::name);
  return found == std::end(kFiles) ? nullptr : found;
}

// Only by name: most programs accept */*.
bool asks_for_html(const Exchange& exchange) {
  const std::string accept = lower_case(exchange.header("Accept").value_or(""));
  const size_t start = accept.find("text/html");
  if (start == std::string::npos) return false;
  const std::string entry = accept.substr(start, accept.find(',', start) - start);
  const size_t weight = entry.find("q=");
  return weight == std::string::npos ||
         entry.find_first_of("123456789", weight) != std::string::npos;
}

std::string_view media_type(std::string_view name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  return name.ends_with(".svg") ? "image/svg+xml" : "application/octet-stream";
}

}  // namespace

const WebFile* find_web_file(const Exchange& exchange) {
  const std::string_view path = exchange.path();
  if (path == "/") return asks_for_html(exchange) ? named(kPage) : nullptr;
  if (!path.starts_with(kFolder)) return nullptr;
  const std::string_view name = path.substr(kFolder.size());
  return name == kPage ? nullptr : named(name);  // its relative addresses hold only at /
}

void send_web_file(const WebFile& file, Arrival& arrival) {
  arrival.add_header("Content-Security-Policy", kPolicy);
  arrival.add_header("X-Content-Type-Options", "nosniff");
  arrival.add_header("X-DNS-Prefetch-Control", "off");  // of the hosts in a model's links
  arrival.add_header("Cache-Control", "no-cache");      // no mix of two versions' files
  if (file.name == kPage) arrival.add_header("Vary", "Accept");
  arrival.respond(200, media_type(file.name), std::string(file.text));
}

}  // namespace lockstep::server
