package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/hdtx/hdtx/internal/layout"
)

// sizeFlag defines a number of bytes, written as 4096, 64KiB or 1.5GB.
func sizeFlag(flags *pflag.FlagSet, to *int64, name string, value int64, usage string) {
	*to = value
	flags.Var((*sizeValue)(to), name, usage)
}

type sizeValue int64

func (s *sizeValue) Type() string { return "size" }

func (s *sizeValue) String() string {
	if *s == 0 {
		return "0"
	}
	return strings.ReplaceAll(strings.Replace(humanize.IBytes(uint64(*s)), ".0 ", " ", 1), " ", "")
}

func (s *sizeValue) Set(text string) error {
	if strings.Contains(text, ",") { // ParseBytes would read 1,5GiB as 15GiB.
		return errors.New("want a size with no comma, such as 1500MB or 1.5GB")
	}
	n, err := humanize.ParseBytes(text)
	if err != nil || n > math.MaxInt64 {
		return errors.New("want a size such as 4096, 64MiB or 1.5GB")
	}
	*s = sizeValue(n)
	return nil
}

// checkPoolSize accepts zero, which asks for the default.
func checkPoolSize(size int64) error {
	if size != 0 && size < layout.MinData {
		return usageErrorf("--size must be at least %dMiB", layout.MinData>>20)
	}
	return nil
}

// listFlag defines a list of words, with commas between them. Giving it again adds to it.
func listFlag(flags *pflag.FlagSet, to *[]string, name, usage string) {
	flags.Var((*listValue)(to), name, usage)
	flags.Lookup(name).DefValue = ""
}

type listValue []string

func (l *listValue) Type() string   { return "list" }
func (l *listValue) String() string { return "[" + strings.Join(*l, ",") + "]" }

func (l *listValue) Set(text string) error {
	*l = append(*l, strings.Fields(strings.ReplaceAll(text, ",", " "))...)
	return nil
}

// durationFlag defines a length of time that is not negative.
func durationFlag(flags *pflag.FlagSet, to *time.Duration, name string, value time.Duration, usage string) {
	*to = value
	flags.Var((*durationValue)(to), name, usage)
}

type durationValue time.Duration

func (d *durationValue) Type() string { return "duration" }

func (d *durationValue) String() string {
	if *d == 0 {
		return "0"
	}
	return time.Duration(*d).String()
}

func (d *durationValue) Set(text string) error {
	value, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err != nil || value < 0 {
		return errors.New("want a duration such as 3us, 500ms or 1m30s")
	}
	*d = durationValue(value)
	return nil
}

// rangeFlag defines a whole number from least to most. The default need not be in that range.
func rangeFlag(flags *pflag.FlagSet, to *int, name string, value, least, most int, usage string) {
	*to = value
	flags.Var(rangeValue{to, least, most}, name, usage)
}

type rangeValue struct {
	value       *int
	least, most int
}

func (r rangeValue) Type() string   { return "int" }
func (r rangeValue) String() string { return strconv.Itoa(*r.value) }

func (r rangeValue) Set(text string) error {
	n, err := strconv.Atoi(text)
	if err != nil || n < r.least || n > r.most {
		return fmt.Errorf("want a whole number from %d to %d", r.least, r.most)
	}
	*r.value = n
	return nil
}

// choiceFlag defines a flag that takes one of a few words, which the shell completes.
func choiceFlag[T ~string](flags *pflag.FlagSet, to *T, name string, value T, usage string, choices ...string) {
	*to = value
	flags.Var(choiceValue[T]{to, choices}, name, usage)
	flags.Lookup(name).Annotations = map[string][]string{choicesAnnotation: choices}
}

const choicesAnnotation = "choices"

type choiceValue[T ~string] struct {
	value   *T
	choices []string
}

func (c choiceValue[T]) Type() string   { return strings.Join(c.choices, "|") }
func (c choiceValue[T]) String() string { return string(*c.value) }

func (c choiceValue[T]) Set(text string) error {
	if !slices.Contains(c.choices, text) {
		return fmt.Errorf("want one of %s", strings.Join(c.choices, ", "))
	}
	*c.value = T(text)
	return nil
}

func completeChoices(root *cobra.Command) {
	visitFlags(root, func(cmd *cobra.Command, flag *pflag.Flag) {
		if choices := flag.Annotations[choicesAnnotation]; choices != nil {
			complete := cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)
			cobra.CheckErr(cmd.RegisterFlagCompletionFunc(flag.Name, complete))
		}
	})
}

// oneArgument accepts the one argument that the command's Use names.
func oneArgument(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("want one %s, and got %d", strings.Fields(cmd.Use)[1], len(args))
	}
	return nil
}

// visitFlags visits the flags that cmd and the commands under it define.
func visitFlags(cmd *cobra.Command, visit func(*cobra.Command, *pflag.Flag)) {
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) { visit(cmd, flag) })
	for _, child := range cmd.Commands() {
		visitFlags(child, visit)
	}
}
