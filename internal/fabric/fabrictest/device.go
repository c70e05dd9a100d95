package fabrictest

import (
	"os"
	"testing"
)

// DeviceAddress returns what find, which is verbs.LocalAddress, gives. Where there is no
// RDMA device it skips the test, or fails it if HDTX_TEST_VERBS=1.
func DeviceAddress(t testing.TB, find func() (string, error)) string {
	t.Helper()
	address, err := find()
	if err != nil && os.Getenv("HDTX_TEST_VERBS") == "1" {
		t.Fatal(err)
	} else if err != nil {
		t.Skipf("%v (`make test` provides a device)", err)
	}
	return address
}
