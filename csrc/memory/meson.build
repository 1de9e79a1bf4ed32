c_sources += files()
subdir('cuda')
