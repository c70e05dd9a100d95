GOLANGCI_LINT_VERSION := v2.16.0
TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/hdtx
GOLANGCI_LINT := $(TOOLS)/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
NFPM_VERSION := v2.43.4
NFPM := $(TOOLS)/nfpm-$(NFPM_VERSION)/nfpm
BENCHSTAT_VERSION := v0.0.0-20260929162123-406019bb8b68
BENCHSTAT := $(TOOLS)/benchstat-$(BENCHSTAT_VERSION)/benchstat
SHELL_SCRIPTS = $(shell grep -rlIE '^.!/(usr/)?bin/(env )?(ba)?sh' --exclude-dir=.git --exclude-dir=bin --exclude-dir=dist --exclude='*.md' --exclude='*.go' .)

.PHONY: demo build package test test-verbs test-install test-systemd lint chaos bench clean

# Checks skip cmd/hdtx/default.pgo, which would have every package compiled once more.
test test-verbs lint chaos: export GOFLAGS := $(shell go env GOFLAGS) -pgo=off

# SmallBank on an embedded cluster. Needs only Go.
demo:
	CGO_ENABLED=0 go run ./cmd/hdtx bench smallbank

# The verbs tag makes missing RDMA headers an error instead of a binary without RDMA.
build:
	scripts/install-deps build
	CGO_ENABLED=1 go build -tags verbs -o bin/hdtx ./cmd/hdtx

# A .deb and a tarball, in dist/.
package: build $(NFPM)
	scripts/package $(NFPM)

test:
	scripts/install-deps test
	scripts/install-ioredis
	CGO_ENABLED=1 go test -race -tags verbs ./...
	# The models, most of the simulator's seeds and the largest inputs are too slow for the race detector.
	CGO_ENABLED=1 go test -tags verbs ./compute ./internal/model ./internal/sim/clustersim
	scripts/test-verbs

test-verbs:
	scripts/install-deps test
	scripts/test-verbs

# The last commit, installed as a user would install it.
test-install:
	scripts/test-install

# The package, under a real systemd on SoftRoCE. It takes some minutes.
test-systemd: package
	scripts/install-deps test
	scripts/test-systemd

lint: $(GOLANGCI_LINT)
	scripts/install-deps lint
	shellcheck $(SHELL_SCRIPTS)
	go vet -tags verbs ./...
	CGO_ENABLED=0 go vet ./...
	$(GOLANGCI_LINT) run

chaos:
	scripts/install-deps test
	go test -tags verbs -c -o bin/chaos.test ./internal/chaos
	bin/chaos.test -test.v -test.run 'Chaos$$' -faults 200
	RXE_MEM=4G RXE_TIMEOUT=3600 scripts/rxe-guest env HDTX_TEST_VERBS=1 HDTX_TEST_SLOW=1 bin/chaos.test -test.v -test.run ChaosVerbs -faults 5
	scripts/test-verbs --long

# The speed suite. It takes BASE=<git ref>, ONLY=<regexp>, COUNT and DURATION: see docs/benchmarks.md.
bench: override export ONLY := $(value ONLY)
bench: $(BENCHSTAT)
	scripts/install-deps test
	scripts/bench-suite $(BENCHSTAT)

clean:
	rm -rf bin dist

$(GOLANGCI_LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

$(NFPM):
	GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

$(BENCHSTAT):
	GOBIN=$(@D) go install golang.org/x/perf/cmd/benchstat@$(BENCHSTAT_VERSION)
