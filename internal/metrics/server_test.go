package metrics

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"

	"go.uber.org/zap"
)

func TestOnlyLoopbackIsOpen(t *testing.T) {
	for want, config := range map[string]Config{
		"needs a token":      {Address: "192.0.2.1:0"},
		"cannot serve pprof": {Address: "192.0.2.1:0", Token: "t", Pprof: true},
	} {
		if _, err := Listen(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v", config, err)
		}
	}
}

func TestTokenHealthAndPprof(t *testing.T) {
	s, err := Listen(Config{Address: "127.0.0.1:0", Token: "right", Logger: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	s.Start(func(context.Context) error { return errors.New("ill") })
	for _, c := range []struct {
		path, token string
		want        int
	}{{"/metrics", "right", 200}, {"/metrics", "wrong", 401}, {"/healthz", "", 401}, {"/healthz", "right", 503}, {"/debug/pprof/", "right", 404}} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+s.Addr()+c.path, nil)
		if err != nil {
			t.Fatal(err)
		}
		request.Header.Set("Authorization", "Bearer "+c.token)
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			t.Fatal(err)
		}
		if response.Body.Close(); response.StatusCode != c.want {
			t.Errorf("%+v: got %d", c, response.StatusCode)
		}
	}
}
