c_sources += files()
