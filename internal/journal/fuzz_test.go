package journal

import (
	"testing"

	"github.com/hdtx/hdtx/internal/layout"
)

func FuzzParsers(f *testing.F) {
	manifest, _ := Manifest{ID: "01", Region: layout.Region{Data: layout.MinData}}.encode()
	f.Add(manifest)
	f.Add(appendItem(append(appendItem(nil, 8, 1), 1), zeroItem|16, 64))
	f.Fuzz(func(t *testing.T, b []byte) {
		if m, err := parseManifest("manifest", b); err == nil && m.Region.Data < layout.MinData {
			t.Fatalf("accepted %+v", m)
		}
		_ = eachItem(b, pageSize, func(offset, length int64, data []byte) error {
			if offset < 0 || length <= 0 || offset+length > pageSize || data != nil && int64(len(data)) != length {
				t.Fatalf("item of %d bytes at %d", length, offset)
			}
			return nil
		})
	})
}
