package bench

import (
	"math/bits"
	"math/rand/v2"
)

// Rand is a seeded generator that a client holds by value. It is wyrand, which costs a sixth of the standard PCG.
type Rand struct{ state uint64 }

// NewRand returns one of a seed's streams.
func NewRand(seed, stream uint64) Rand {
	return Rand{rand.NewPCG(seed, stream*0x9E3779B97F4A7C15).Uint64()}
}

// Uint64 returns 64 random bits.
func (r *Rand) Uint64() uint64 {
	r.state += 0xA0761D6478BD642F
	high, low := bits.Mul64(r.state, r.state^0xE7037ED1A0B428DB)
	return high ^ low
}

// Below returns a number from 0 to n-1.
func (r *Rand) Below(n int) int {
	high, _ := bits.Mul64(r.Uint64(), uint64(n))
	return int(high)
}

// Between returns a number from low to high, both included.
func (r *Rand) Between(low, high int) int { return low + r.Below(high-low+1) }

// Percent is true p times in a hundred.
func (r *Rand) Percent(p int) bool { return r.Below(100) < p }

// NonUniform is the NURand(a, low, high) of TPC-C, with constant c. TATP uses it with c = 0.
func (r *Rand) NonUniform(a, low, high, c int) int {
	return int(uint32((r.Below(a+1)|r.Between(low, high))+c)%uint32(high-low+1)) + low
}

// Fill fills text with characters of an alphabet.
func (r *Rand) Fill(text []byte, alphabet string) {
	var word uint64
	for i := range text {
		if i%8 == 0 {
			word = r.Uint64()
		}
		var pick uint64
		pick, word = bits.Mul64(word, uint64(len(alphabet)))
		text[i] = alphabet[pick]
	}
}

// Perm returns the numbers from 0 to n-1 in random order.
func (r *Rand) Perm(n int) []int { return rand.New(r).Perm(n) }

// Mix draws transaction types.
type Mix [100]uint8

// NewMix takes each type's percentage. They must add up to 100.
func NewMix(percent ...int) *Mix {
	var types []uint8
	for kind, share := range percent {
		for range share {
			types = append(types, uint8(kind))
		}
	}
	if len(types) != len(Mix{}) {
		panic("bench: a mix must add up to 100")
	}
	return (*Mix)(types)
}

// Draw returns a type.
func (m *Mix) Draw(r *Rand) int { return int(m[r.Below(len(m))]) }
