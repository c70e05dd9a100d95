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
	sure         uint64 // the acceptance of its last rank
	// A point of the band's column that is not below keep goes to the band numbered alias.
	keep, alias uint32
}

// bandsPerDoubling is also how many of the first ranks have a band each.
const bandsPerDoubling = 32

func newZipf(n int, exponent float64) zipf {
	z := zipf{n: n, exponent: exponent}
	var weights []float64
	var total float64
	for first := uint64(1); first <= uint64(n); {
		width := min(max(first/bandsPerDoubling, 1), uint64(n)+1-first)
		weight := float64(width) * math.Pow(float64(first), -exponent)
		z.bands = append(z.bands, band{first: first, width: width, sure: z.acceptance(first, width-1), alias: uint32(len(z.bands))})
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
		z.bands[l].keep, z.bands[l].alias = uint32(fraction(weights[l])>>32), uint32(h)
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
		_, kept := bits.Sub64(point>>32, uint64(z.bands[column].keep), 0) // A branch would be mispredicted.
		b := &z.bands[column*kept+uint64(z.bands[column].alias)*(1-kept)]
		offset, chance := bits.Mul64(r.Uint64(), b.width)
		if chance < b.sure || chance < z.acceptance(b.first, offset) {
			return int(b.first + offset - 1)
		}
	}
}

// acceptance returns how much less likely a rank is than the first of its band, in units of 2^-64.
func (z *zipf) acceptance(first, offset uint64) uint64 {
	return fraction(math.Exp(-z.exponent * math.Log1p(float64(offset)/float64(first))))
}

func fraction(x float64) uint64 { return uint64(min(x, 1-0x1p-53) * 0x1p64) }
