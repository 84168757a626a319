#pragma once

namespace lockstep::hub {

// The file of trusted authorities, for CURLOPT_CAINFO: SSL_CERT_FILE, or else the system's. It may
// be null. A bundle's libcurl knows only where the distribution that built it keeps the file.
const char* certificate_file();

}  // namespace lockstep::hub
