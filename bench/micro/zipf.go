package micro

import (
	"math"
	"math/bits"

	"github.com/hdtx/hdtx/bench"
)

// zipf draws k from 0 to n-1 with probability proportional to (k+1)^-exponent. Unlike math/rand's, it takes
// exponents of 1 and below. It cuts the ranks into narrow bands, picks a band by Walker's alias method as if all
// its ranks were as likely as its first, picks a rank in it, and rejects that as often as it is less likely.
type zipf struct {
	n        int
	exponent float64
	bands    []band
}

type band struct {
	first, width uint64
	// A point of the band's column that is not below keep goes to the band numbered alias.
	keep  uint64
	alias int
}

// bandsPerDoubling is also how many of the first ranks have a band each.
const bandsPerDoubling = 16

func newZipf(n int, exponent float64) zipf {
	z := zipf{n: n, exponent: exponent}
	var weights []float64
	var total float64
	for first := uint64(1); first <= uint64(n); {
		width := min(max(first/bandsPerDoubling, 1), uint64(n)+1-first)
		weight := float64(width) * math.Pow(float64(first), -exponent)
		z.bands = append(z.bands, band{first: first, width: width, alias: len(z.bands)})
		weights, total, first = append(weights, weight), total+weight, first+width
	}
	var light, heavy []int
	classify := func(i int) {
		if weights[i] < 1 {
			light = append(light, i)
		} else {
			heavy = append(heavy, i)
		}
	}
	for i := range weights {
		weights[i] *= float64(len(weights)) / total
		classify(i)
	}
	for ; len(light) > 0 && len(heavy) > 0; light = light[1:] {
		l, h := light[0], heavy[0]
		z.bands[l].keep, z.bands[l].alias = uint64(math.Ldexp(weights[l], 64)), h
		weights[h], heavy = weights[h]-(1-weights[l]), heavy[1:]
		classify(h)
	}
	return z
}

func (z *zipf) draw(r *bench.Rand) int {
	if z.exponent == 0 {
		return r.Below(z.n)
	}
	for {
		column, point := bits.Mul64(r.Uint64(), uint64(len(z.bands)))
		_, kept := bits.Sub64(point, z.bands[column].keep, 0) // A branch would be mispredicted.
		b := &z.bands[column*kept+uint64(z.bands[column].alias)*(1-kept)]
		offset, _ := bits.Mul64(r.Uint64(), b.width)
		// The tangent at the band's first rank lies below the curve, and spares nearly all draws the power.
		first, past, chance := float64(int64(b.first)), float64(int64(offset)), float64(int64(r.Uint64()>>11))/(1<<53)
		if chance*first < first-z.exponent*past || chance < math.Pow(first/(first+past), z.exponent) {
			return int(b.first + offset - 1)
		}
	}
}
