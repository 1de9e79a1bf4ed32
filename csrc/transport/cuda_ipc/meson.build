c_sources += files('transport.c', '../staging.c')
