"""Evaluation of polynomials: the ATen backend, generated kernels and their torch ops."""
