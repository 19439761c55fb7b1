"""The thermal conductivity of a solid by Green and Kubo: python examples/green_kubo.py MODEL STRUCTURE

MODEL is a model file, a published name such as 7net-0, or a package with the heat flux. STRUCTURE is a periodic cell of
some hundred atoms, at its volume for the temperature. The plot shows whether the integral has levelled off.
"""

import argparse

import ase.io
import matplotlib.pyplot as plt
import numpy as np
from ase import units
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import MaxwellBoltzmannDistribution, Stationary
from ase.md.verlet import VelocityVerlet
from scipy.integrate import cumulative_trapezoid
from scipy.signal import correlate

from equi_export.ase import Calculator

PS = 1000 * units.fs
WATT_PER_METRE_KELVIN = units.J / (units.second * units.m)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("structure")
parser.add_argument("--kelvin", type=float, default=600)
parser.add_argument("--runs", type=int, default=8, help="independent runs, whose scatter gives the error")
parser.add_argument("--warm-up", type=float, default=10, help="ps with a thermostat, before each run")
parser.add_argument("--length", type=float, default=200, help="ps of each run")
parser.add_argument("--window", type=float, default=10, help="ps over which the correlation is integrated")
parser.add_argument("--step", type=float, default=2, help="fs of a step")
parser.add_argument("--every", type=int, default=5, help="steps between two samples of the flux")
parser.add_argument("--plot", default="conductivity.png")
options = parser.parse_args()
if options.runs < 2 or options.window > options.length / 2:
    parser.error("an error bar needs two runs or more, each at least twice as long as the window")

step, generator = options.step * units.fs, np.random.default_rng(0)
interval = options.every * step
lags = np.arange(round(options.window * PS / interval) + 1)


def sampled_flux(atoms):
    """Return the flux in a run at constant energy, and the run's mean temperature."""
    Langevin(atoms, step, temperature_K=options.kelvin, friction=2 / PS, fixcm=False, rng=generator).run(
        round(options.warm_up * PS / step)
    )
    Stationary(atoms)
    dynamics, fluxes, momenta, kelvins = VelocityVerlet(atoms, step), [], [], []
    for _ in range(round(options.length * PS / interval)):
        dynamics.run(options.every)
        fluxes.append(atoms.calc.get_property("heat_flux", atoms))
        momenta.append(np.ravel([atoms.get_momenta()[atoms.numbers == z].sum(0) for z in elements[1:]]))
        kelvins.append(atoms.get_temperature())
    # In a solid, the part of the flux that follows each element's momentum carries no heat, and only adds noise.
    # The first element's momentum is minus the others'. The flux's mean stays: removing it would lower the integral.
    known = np.array(momenta)
    return fluxes - known @ np.linalg.lstsq(known, fluxes, rcond=None)[0], np.mean(kelvins)


def running_conductivity(flux, kelvin, volume):
    """Return the integral of the flux's autocorrelation up to each lag, as a mean over x, y and z."""
    correlation = np.mean([correlate(one, one)[len(one) - 1 + lags] for one in flux.T], axis=0) / (len(flux) - lags)
    integral = cumulative_trapezoid(correlation, dx=interval, initial=0)
    return integral / (volume * units.kB * kelvin**2) / WATT_PER_METRE_KELVIN


atoms = ase.io.read(options.structure)
elements = sorted(set(atoms.numbers.tolist()))
atoms.calc = Calculator(options.model, elements=elements)
MaxwellBoltzmannDistribution(atoms, temperature_K=2 * options.kelvin, rng=generator)  # half goes into the bonds
curves = []
for run in range(options.runs):
    flux, kelvin = sampled_flux(atoms)
    curves.append(running_conductivity(flux, kelvin, atoms.get_volume()))
    print(f"run {run + 1} at {kelvin:.0f} K: {curves[-1][len(lags) // 2 :].mean():.4g} W/(m K)", flush=True)

plateaus = np.array(curves)[:, len(lags) // 2 :].mean(1)
print(f"conductivity: {plateaus.mean():.4g} ± {plateaus.std(ddof=1) / options.runs**0.5:.2g} W/(m K)")

times, mean, error = lags * interval / PS, np.mean(curves, 0), np.std(curves, 0, ddof=1) / options.runs**0.5
plt.plot(times, np.transpose(curves), color="0.8", linewidth=0.7)
plt.fill_between(times, mean - error, mean + error, alpha=0.3, label="standard error")
plt.plot(times, mean, label=f"mean of {options.runs} runs")
plt.hlines(plateaus.mean(), times[len(lags) // 2], times[-1], color="black", linestyles="dashed", label="result")
plt.xlabel("upper limit of the integral (ps)")
plt.ylabel("thermal conductivity (W/(m K))")
plt.legend()
plt.savefig(options.plot, dpi=150)
