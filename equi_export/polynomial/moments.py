"""A kernel's derivative that also weights each row by how far its message travels, for the heat flux."""

from collections.abc import Mapping

from equi_export.polynomial.form import Monomial, Polynomial, Slot


def with_moments(
    backward: Polynomial, gradient_places: Mapping[int, int], cotangent_places: Mapping[int, int]
) -> tuple[Polynomial, list[int]]:
    """Return `backward` with three more outputs for some of its gradients, and the numbers of those gradients.

    An operand that is not at an edge's centre has a place: the number of a further input, which holds the vector from
    there to the centre. The new outputs are a gradient's terms times each component of the way from that gradient's
    place to the place of the term's cotangent.
    """
    first_place, ways = len(backward.input_sizes), []
    for monomial, coefficient in backward.terms:
        start = gradient_places.get(monomial.output.operand)
        end = next((cotangent_places[f.operand] for f in monomial.factors if f.operand in cotangent_places), None)
        legs = [(start, coefficient), (end, -coefficient)] if start != end else []
        ways += [(monomial, first_place + place, signed) for place, signed in legs if place is not None]
    moved = sorted({monomial.output.operand for monomial, *_ in ways})
    terms = list(backward.terms)
    for (channels, output, factors), operand, coefficient in ways:
        first_output = len(backward.output_sizes) + 3 * moved.index(output.operand)
        for axis in range(3):
            component = Slot(operand, axis, int(channels == 1))
            moment = output._replace(operand=first_output + axis)
            terms.append((Monomial(channels, moment, (*factors, component)), coefficient))
    places = len({*gradient_places.values(), *cotangent_places.values()})
    output_sizes = [*backward.output_sizes, *(backward.output_sizes[i] for i in moved for _ in range(3))]
    return Polynomial.collect([*backward.input_sizes, *[3] * places], output_sizes, terms, backward.definitions), moved
