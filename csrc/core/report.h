/* What the engine has chosen and done, as JSON. */
#pragma once

#include "core/engine.h"

void report_engine(const struct pyxfer_engine *engine, struct json *json);
/* Needs no engine. */
void report_host(const struct settings *settings, struct json *json);
