c_sources += files('adapter.c', 'connect.c', 'library.c', 'plan.c', 'rail.c', 'region.c', 'verbs.c')
