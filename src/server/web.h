// The web page. Its files, those of web/, are built into the program.
#pragma once

#include <string_view>

#include "server/http/connection.h"

namespace lockstep::server {

struct WebFile {
  std::string_view name;
  std::string_view text;
};

// The file at /web/NAME, or the page itself for a request to / that asks for HTML. Else null.
const WebFile* find_web_file(const Exchange& exchange);
void send_web_file(const WebFile& file, Arrival& arrival);

}  // namespace lockstep::server
