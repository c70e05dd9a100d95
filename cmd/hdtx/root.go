package main

import (
	"io"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// app is what all commands share.
type app struct {
	root *cobra.Command
	// log writes to standard error. It is set before a command's RunE is called.
	log *zap.Logger
	// started is set once the command line and the settings have been accepted.
	started bool

	configFile, logLevel, logFormat string
}

var subcommands []func(*app) *cobra.Command

// register adds a command to hdtx. Each of its flags is also a variable and a key of the settings file.
func register(newCommand func(*app) *cobra.Command) { subcommands = append(subcommands, newCommand) }

func newApp() *app {
	a := &app{}
	a.root = &cobra.Command{
		Use:   "hdtx",
		Short: "Replicated, strictly serializable transactions on disaggregated memory",
		Long: `hdtx is a replicated, strictly serializable key-value store on RDMA disaggregated memory.

Every flag can also be given as a variable (--secret-file is HDTX_SECRET_FILE) or as a key of
the YAML or TOML file that --config names. A flag beats a variable, which beats the file.

Exit codes: 0 success, 1 failure, 2 bad usage or setting, 3 failed check or corrupt data,
4 cluster unavailable, 130 interrupted.`,
		Example: `  # Load, run and check a benchmark in this process
  hdtx bench smallbank

  # Form a cluster: start a memory node on each server, then
  hdtx memnode --etcd http://127.0.0.1:2379 --dir /var/lib/hdtx --size 8GiB
  hdtx init --etcd http://127.0.0.1:2379 --replicas 2`,
		Version:           version(),
		SilenceUsage:      true,
		SilenceErrors:     true,
		PersistentPreRunE: a.start,
	}
	flags := a.root.PersistentFlags()
	flags.StringVar(&a.configFile, "config", "", "settings `file`, YAML or TOML")
	choiceFlag(flags, &a.logLevel, "log-level", "info", "least level to log", "debug", "info", "warn", "error")
	choiceFlag(flags, &a.logFormat, "log-format", "text", "format of the log", "text", "json")
	for _, newCommand := range subcommands {
		a.root.AddCommand(newCommand(a))
	}
	completeChoices(a.root)
	return a
}

func (a *app) start(cmd *cobra.Command, _ []string) error {
	if err := applySettings(cmd, a.configFile); err != nil {
		return err
	}
	if err := cmd.ValidateRequiredFlags(); err != nil {
		return err
	}
	if err := cmd.ValidateFlagGroups(); err != nil {
		return err
	}
	level, err := zapcore.ParseLevel(a.logLevel)
	if err != nil {
		return err
	}
	a.log = newLogger(cmd.ErrOrStderr(), level, a.logFormat)
	a.started = true
	return nil
}

func newLogger(to io.Writer, level zapcore.Level, format string) *zap.Logger {
	config := zap.NewProductionEncoderConfig()
	config.EncodeTime = zapcore.ISO8601TimeEncoder
	config.EncodeDuration = zapcore.StringDurationEncoder
	encoder := zapcore.NewConsoleEncoder(config)
	if format == "json" {
		encoder = zapcore.NewJSONEncoder(config)
	}
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(to)), level))
}

// quietLog is for a command whose report is all that a good run prints, unless --log-level asks for more.
func (a *app) quietLog(cmd *cobra.Command) *zap.Logger {
	if cmd.Flags().Changed("log-level") {
		return a.log
	}
	return a.log.WithOptions(zap.IncreaseLevel(zap.WarnLevel))
}
