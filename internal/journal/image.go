package journal

import (
	"bytes"
	"errors"
	"io/fs"
)

// The image is a header page and then a sparse copy of the region.
const imageStart = pageSize

func (m Manifest) imageSize() int64 { return imageStart + int64(m.Region.Size()) }

func (d *Dir) openImage() (File, error) { return d.open(imageName, imageMagic, d.manifest.imageSize()) }

// SaveImage writes a region that no longer changes to the image, and marks the directory Saved.
// backing is the file that the region maps: its holes are skipped.
func (d *Dir) SaveImage(region []byte, backing File) error {
	m := d.manifest
	err := d.create(imageName, imageMagic.Header(m.ID), m.imageSize(), func(image File) error {
		return EachExtent(backing, 0, int64(len(region)), func(start, end int64) error {
			return writeSparse(image, region[start:end], imageStart+start)
		})
	})
	if err != nil {
		return err
	}
	m.State = Saved
	return d.Store(m)
}

// writeSparse writes the pages of b that are not all zero.
func writeSparse(f File, b []byte, offset int64) error {
	for len(b) > 0 {
		run := 0
		for run < len(b) && !isZero(b[run:min(run+pageSize, len(b))]) {
			run = min(run+pageSize, len(b))
		}
		if run == 0 {
			run = min(pageSize, len(b))
		} else if _, err := f.WriteAt(b[:run], offset); err != nil {
			return err
		}
		b, offset = b[run:], offset+int64(run)
	}
	return nil
}

func isZero(page []byte) bool { return bytes.Equal(page, zeros[:len(page)]) }

// LoadImage reads the image of a Saved directory into a zeroed region.
func (d *Dir) LoadImage(region []byte) error {
	image, err := d.openImage()
	if err != nil {
		return err
	}
	return errors.Join(load(image, region), image.Close())
}

// RemoveImage removes an image that has gone stale, if there is one.
func (d *Dir) RemoveImage() error {
	if err := d.fs.Remove(d.Path(imageName)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func load(image File, region []byte) error {
	return EachExtent(image, imageStart, imageStart+int64(len(region)), func(start, end int64) error {
		_, err := image.ReadAt(region[start-imageStart:end-imageStart], start)
		return err
	})
}
