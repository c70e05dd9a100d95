package micro

import (
	"math"
	"testing"

	"github.com/hdtx/hdtx/bench"
)

// Small cells show a fault within bands, and large ones a fault between them.
func TestZipfFollowsItsLaw(t *testing.T) {
	const draws = 2_000_000
	for _, n := range []int{1, 20, 300, 100_000} {
		for _, exponent := range []float64{0, 0.5, 0.99, 1, 2, maxZipf} {
			z, r := newZipf(n, exponent), bench.NewRand(1, 1)
			counts, wants, total := make([]float64, n), make([]float64, n), 0.0
			for range draws {
				counts[z.draw(&r)]++
			}
			for k := range wants {
				wants[k] = math.Pow(float64(k+1), -exponent)
				total += wants[k]
			}
			for _, least := range []float64{20, draws / 20} {
				var count, want, chi, cells float64
				for k := range n {
					if count, want = count+counts[k], want+draws*wants[k]/total; want >= least || k == n-1 && want > 5 {
						count, want, chi, cells = 0, 0, chi+(count-want)*(count-want)/want, cells+1
					}
				}
				if chi > cells+5*math.Sqrt(2*cells) {
					t.Errorf("%d keys, exponent %v: chi-squared is %.0f over %v cells", n, exponent, chi, cells)
				}
			}
		}
	}
}
