c_sources += files('verbs.c')
