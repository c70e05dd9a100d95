package resp

// maxPatternSize bounds the cost of a match, which is at worst the product of the two lengths.
const maxPatternSize = 4 << 10

func checkPattern(pattern []byte) error {
	if len(pattern) > maxPatternSize {
		return errorf("pattern exceeds maximum allowed size (%d bytes)", maxPatternSize)
	}
	return nil
}

// matchGlob matches Redis's patterns: *, ?, [a-c], [^a] and \x. It only ever backtracks to the last star.
func matchGlob(pattern, name []byte) bool {
	if len(name) == 0 {
		return len(pattern) == 0 || string(pattern) == "*"
	}
	p, n := 0, 0
	afterStar, starEnd := -1, 0
	for n < len(name) {
		if p < len(pattern) {
			if pattern[p] == '*' {
				p++
				afterStar, starEnd = p, n
				continue
			}
			if size, ok := matchByte(pattern[p:], name[n]); ok {
				p, n = p+size, n+1
				continue
			}
		}
		if afterStar < 0 {
			return false
		}
		starEnd++
		p, n = afterStar, starEnd
	}
	for p < len(pattern) && pattern[p] == '*' {
		p++
	}
	return p == len(pattern)
}

// matchByte matches the pattern's first element, and returns that element's size.
func matchByte(pattern []byte, c byte) (size int, ok bool) {
	switch {
	case pattern[0] == '?':
		return 1, true
	case pattern[0] == '\\' && len(pattern) > 1:
		return 2, pattern[1] == c
	case pattern[0] != '[':
		return 1, pattern[0] == c
	}
	set := pattern[1:]
	negated := len(set) > 0 && set[0] == '^'
	if negated {
		set = set[1:]
	}
	for len(set) > 0 && set[0] != ']' {
		switch {
		case set[0] == '\\' && len(set) > 1:
			ok, set = ok || set[1] == c, set[2:]
		case len(set) > 2 && set[1] == '-':
			ok, set = ok || min(set[0], set[2]) <= c && c <= max(set[0], set[2]), set[3:]
		default:
			ok, set = ok || set[0] == c, set[1:]
		}
	}
	// A set that is never closed ends with the pattern.
	return len(pattern) - max(len(set)-1, 0), ok != negated
}
