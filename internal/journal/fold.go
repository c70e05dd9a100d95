package journal

import "slices"

const (
	// foldBatch bounds the bytes of items that a folder holds.
	foldBatch = 8 << 20
	// maxRun bounds one read and write of the image.
	maxRun = 1 << 20
)

// A folder applies items to the image. It sorts them by page, so that a page costs one
// read and one write a batch however often it changed. Folding a generation twice is harmless.
type folder struct {
	image      File
	regionSize uint64
	pieces     []piece
	order      []rank
	held       int
	run        []byte
}

// A piece is the part of an item that lies in one page.
type piece struct {
	offset int64
	data   []byte
}

// A rank is a piece's page and then its number. Plain integers sort several times faster than pieces.
type rank uint64

// pieceBits is enough for a batch and the largest group, in the smallest items.
const pieceBits = 26

func (r rank) page() int64 { return int64(r >> pieceBits) }
func (r rank) piece() int  { return int(r & (1<<pieceBits - 1)) }

func (f *folder) addGroup(items []byte) error {
	err := eachItem(items, f.regionSize, f.addItem)
	if f.held += len(items); err == nil && f.held >= foldBatch {
		return f.flush()
	}
	return err
}

func (f *folder) addItem(offset, length int64, data []byte) error {
	if data == nil {
		if err := f.flush(); err != nil {
			return err
		}
		return f.image.Punch(imageStart+offset, length)
	}
	for len(data) > 0 {
		n := min(int64(len(data)), pageSize-offset%pageSize)
		f.order = append(f.order, rank(offset/pageSize<<pieceBits)|rank(len(f.pieces)))
		f.pieces = append(f.pieces, piece{offset, data[:n]})
		offset, data = offset+n, data[n:]
	}
	return nil
}

func (f *folder) flush() error {
	slices.Sort(f.order)
	for rest := f.order; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].page() <= rest[n-1].page()+1 && rest[n].page() < rest[0].page()+maxRun/pageSize {
			n++
		}
		if err := f.writeRun(rest[:n]); err != nil {
			return err
		}
		rest = rest[n:]
	}
	clear(f.pieces)
	f.pieces, f.order, f.held = f.pieces[:0], f.order[:0], 0
	return nil
}

// writeRun applies pieces that lie in consecutive pages.
func (f *folder) writeRun(ranks []rank) error {
	first := f.pieces[ranks[0].piece()]
	start, data := first.offset, first.data
	if len(ranks) > 1 {
		start = ranks[0].page() * pageSize
		size := int((ranks[len(ranks)-1].page()+1)*pageSize - start)
		f.run = slices.Grow(f.run[:0], size)
		data = f.run[:size]
		if _, err := f.image.ReadAt(data, imageStart+start); err != nil {
			return err
		}
		for _, r := range ranks {
			p := &f.pieces[r.piece()]
			copy(data[p.offset-start:], p.data)
		}
	}
	_, err := f.image.WriteAt(data, imageStart+start)
	return err
}
