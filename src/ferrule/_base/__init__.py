"""What every layer uses: errors, addresses, options, buffers, operations and C declarations."""
