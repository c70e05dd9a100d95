package micro

import (
	"math"
	"testing"

	"github.com/hdtx/hdtx/bench"
)

func TestZipfFollowsItsLaw(t *testing.T) {
	const n, draws = 20, 50_000
	for _, exponent := range []float64{0, 0.5, 0.99, 1, 2, maxZipf} {
		z, r := newZipf(n, exponent), bench.NewRand(1, 1)
		var counts [n]float64
		for range draws {
			counts[z.draw(&r)]++
		}
		var total float64
		for k := range n {
			total += math.Pow(float64(k+1), -exponent)
		}
		for k, count := range counts {
			if want := draws * math.Pow(float64(k+1), -exponent) / total; math.Abs(count-want) > 4*math.Sqrt(want)+1 {
				t.Errorf("exponent %v: key %d was drawn %v times, not about %.0f", exponent, k, count, want)
			}
		}
	}
}
