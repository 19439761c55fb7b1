"""Standard atomic weights, by which a wrong order of elements shows in a script's masses."""

from __future__ import annotations

from collections.abc import Sequence

_TABLE = """
0 1.01 4 6.94 9.01 10.81 12.01 14.01 16 19 20.18 22.99 24.3 26.98 28.09 30.97 32.06 35.45 39.95 39.1 40.08 44.96
47.87 50.94 52 54.94 55.84 58.93 58.69 63.55 65.38 69.72 72.63 74.92 78.97 79.9 83.8 85.47 87.62 88.91 91.22 92.91
95.95 97.91 101.07 102.91 106.42 107.87 112.41 114.82 118.71 121.76 127.6 126.9 131.29 132.91 137.33 138.91 140.12
140.91 144.24 144.91 150.36 151.96 157.25 158.93 162.5 164.93 167.26 168.93 173.05 174.97 178.49 180.95 183.84
186.21 190.23 192.22 195.08 196.97 200.59 204.38 207.2 208.98 208.98 209.99 222.02 223.02 226.03 227.03 232.04
231.04 238.03 237.05 244.06 243.06 247.07 247.07 251.08 252.08 257.1 258.1 259.1 262.11 267.12 268.13 271.13 270.13
269.13 278.16 281.17 281.17 285.18 286.18 289.19 289.19 293.2 293.21 294.21
"""
MASSES = [float(mass) for mass in _TABLE.split()]  # by atomic number
MARGIN = 0.6  # a mass this near fits an element, even if it was rounded to a whole number


def are_out_of_order(numbers: Sequence[int], masses: Sequence[float]) -> bool:
    """Whether some types' masses fit their elements in another order. script.h has the same rule, for the plugin."""
    links = set()  # from a named element to the one that its mass fits
    for number, mass in zip(numbers, masses, strict=True):
        fitting = min([number, *numbers], key=lambda other: abs(MASSES[other] - mass))
        if fitting != number and abs(MASSES[fitting] - mass) < MARGIN:
            links.add((number, fitting))
    for _ in numbers:  # only rings are left, and one odd mass, which may be an isotope, is no ring
        links = {link for link in links if link[1] in dict(links)}
    return bool(links)
