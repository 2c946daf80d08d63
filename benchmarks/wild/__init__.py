"""Real leaks in released libraries, each run on the faulty release and on the mended one."""
