#pragma once

#include "server/http/connection.h"
#include "server/service.h"

namespace lockstep::server {

// Takes a request past the guards to its route, or answers with an error. Counts and logs it.
void route_request(const Service& service, Arrival& arrival);

}  // namespace lockstep::server
