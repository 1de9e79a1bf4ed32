c_sources += files('ledger.c', 'pipe.c', 'transport.c', '../staging.c')
