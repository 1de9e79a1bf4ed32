/* TLS 1.3 on a TCP connection, with a pre-shared key and no certificates. */
#pragma once

#include "transport/transport.h"

/* Loads libssl and sets it up, which takes some milliseconds the first time. */
pyxfer_status tls_prepare(struct error *error);

/* The encrypt() of a socket's connection, once tls_prepare() has succeeded. */
int tls_start(struct connection *connection, bool is_caller, struct bytes key, struct bytes clear);
