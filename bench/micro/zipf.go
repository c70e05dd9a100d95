package micro

import (
	"math"

	"github.com/hdtx/hdtx/bench"
)

// zipf draws k from 0 to n-1 with probability proportional to (k+1)^-exponent, by Hörmann and
// Derflinger's rejection-inversion. Unlike math/rand's, it takes exponents of 1 and below.
type zipf struct {
	n        int
	exponent float64
	// A uniform point from low to high is mapped through the inverse of area.
	low, high float64
	// A point no further than this below its rank is accepted without a test.
	slack float64
	// ranks has the rank of each slice of points that all map to one, and otherwise zero. It spares most draws the logarithm.
	ranks []uint16
}

const sliceShift = 49

func newZipf(n int, exponent float64) zipf {
	z := zipf{n: n, exponent: exponent}
	z.low, z.high = z.area(1.5)-1, z.area(float64(n)+0.5)
	z.slack = 2 - z.inverse(z.area(2.5)-math.Pow(2, -exponent))
	z.ranks = make([]uint16, 1<<(64-sliceShift))
	for i := 0; i < len(z.ranks) && exponent > 0; i++ {
		first := uint64(i) << sliceShift
		if rank := z.rankAt(first); rank <= math.MaxUint16 && rank == z.rankAt(first|(1<<sliceShift-1)) {
			z.ranks[i] = uint16(rank)
		}
	}
	return z
}

// area is the integral of x^-exponent from 1 to x.
func (z *zipf) area(x float64) float64 {
	if z.exponent == 1 {
		return math.Log(x)
	}
	return math.Expm1((1-z.exponent)*math.Log(x)) / (1 - z.exponent)
}

func (z *zipf) inverse(area float64) float64 {
	if z.exponent == 1 {
		return math.Exp(area)
	}
	return math.Exp(math.Log1p((1-z.exponent)*area) / (1 - z.exponent))
}

// rankAt returns the rank that a uniform point maps to, or zero if the point is rejected.
func (z *zipf) rankAt(point uint64) int {
	area := z.low + (z.high-z.low)*float64(point>>11)/(1<<53)
	x := z.inverse(area)
	rank := min(max(math.Round(x), 1), float64(z.n))
	if rank-x <= z.slack || area >= z.area(rank+0.5)-math.Pow(rank, -z.exponent) {
		return int(rank)
	}
	return 0
}

func (z *zipf) draw(r *bench.Rand) int {
	if z.exponent == 0 {
		return r.Below(z.n)
	}
	for {
		point := r.Uint64()
		rank := int(z.ranks[point>>sliceShift])
		if rank == 0 {
			rank = z.rankAt(point)
		}
		if rank > 0 {
			return rank - 1
		}
	}
}
