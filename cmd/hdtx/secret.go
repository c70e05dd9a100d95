package main

import (
	"errors"
	"io"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/hdtx/hdtx/internal/control"
)

func addSecretFlag(flags *pflag.FlagSet, path *string) {
	flags.StringVar(path, "secret-file", "", "`file` that holds the cluster's secret")
}

// readClusterSecret reads the file that --secret-file names.
func readClusterSecret(path string) (string, error) {
	secret, err := readSecret("secret-file", path)
	if secret != "" && len(secret) < control.MinSecret {
		return "", usageErrorf("--secret-file: %s holds %d bytes, and a secret needs at least %d", path, len(secret), control.MinSecret)
	}
	return secret, err
}

// readSecret returns a file's text without the space around it, or nothing if no file is named.
// Secrets come in files because other users can read a command line.
func readSecret(flag, path string) (string, error) {
	const limit = 4096
	if path == "" {
		return "", nil
	}
	file, err := os.Open(path)
	if err != nil {
		return "", usageErrorf("--%s: %w", flag, err)
	}
	text, err := io.ReadAll(io.LimitReader(file, limit+1))
	if err = errors.Join(err, file.Close()); err != nil {
		return "", usageErrorf("--%s: %w", flag, err)
	}
	secret := strings.TrimSpace(string(text))
	if secret == "" || len(text) > limit {
		return "", usageErrorf("--%s: %s must hold from 1 to %d bytes", flag, path, limit)
	}
	return secret, nil
}
