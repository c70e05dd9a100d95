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
	n, err := humanize.ParseBytes(text)
	if err != nil || n > math.MaxInt64 {
		return errors.New("want a size such as 4096, 64MiB or 1.5GB")
	}
	*s = sizeValue(n)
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

// visitFlags visits the flags that cmd and the commands under it define.
func visitFlags(cmd *cobra.Command, visit func(*cobra.Command, *pflag.Flag)) {
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) { visit(cmd, flag) })
	for _, child := range cmd.Commands() {
		visitFlags(child, visit)
	}
}
