backend: native
