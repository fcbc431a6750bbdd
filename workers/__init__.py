"""Where members run: devices, the process pool and the shared result tensor. No database or HTTP."""
