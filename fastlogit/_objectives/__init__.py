"""The binary and multinomial losses on laid-out data, and the data term that solvers use."""
