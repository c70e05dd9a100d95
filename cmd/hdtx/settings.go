package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cast"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/spf13/viper"
)

const (
	envPrefix = "HDTX_"
	// testEnvPrefix is left to the test suite.
	testEnvPrefix = envPrefix + "TEST_"
)

// beatenByAnnotation names the flags that, on the command line, void a flag's variable and key.
const beatenByAnnotation = "beaten-by"

func envName(flag string) string {
	return envPrefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

func isSetting(variable string) bool {
	return strings.HasPrefix(variable, envPrefix) && !strings.HasPrefix(variable, testEnvPrefix)
}

// applySettings gives each flag that the command line left out its value from the
// environment, or else from the command's section of the file, or else from the file's top level.
func applySettings(cmd *cobra.Command, path string) error {
	keys := settingKeys(cmd.Root())
	if err := checkEnvironment(keys); err != nil {
		return err
	}
	path = cmp.Or(path, os.Getenv(envName("config")))
	file, err := readSettings(path, keys)
	if err != nil {
		return err
	}
	var errs []error
	flags := cmd.Flags()
	var typed []string
	flags.Visit(func(flag *pflag.Flag) { typed = append(typed, flag.Name) })
	flags.VisitAll(func(flag *pflag.Flag) {
		beaten := slices.ContainsFunc(flag.Annotations[beatenByAnnotation], func(name string) bool {
			return slices.Contains(typed, name) && flags.Lookup(name).Value.String() != ""
		})
		if flag.Changed || beaten || !keys[flag.Name] {
			return
		}
		source := envName(flag.Name)
		text := os.Getenv(source)
		if text == "" {
			key := sectionOf(cmd) + "." + flag.Name
			if !file.IsSet(key) {
				key = flag.Name
			}
			if !file.IsSet(key) {
				return
			}
			source = fmt.Sprintf("%s: key %q", path, key)
			if text, err = settingText(file.Get(key)); err != nil {
				errs = append(errs, fmt.Errorf("%s: want a value or a list of values", source))
				return
			}
		}
		if err := setFlag(flags, flag, text); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", source, err))
		}
	})
	return errors.Join(errs...)
}

// setFlag also takes the words that older YAML has for a switch.
func setFlag(flags *pflag.FlagSet, flag *pflag.Flag, text string) error {
	if flag.Value.Type() != "bool" {
		return flags.Set(flag.Name, text)
	}
	words := map[string]string{"yes": "true", "on": "true", "no": "false", "off": "false"}
	if flags.Set(flag.Name, cmp.Or(words[strings.ToLower(text)], text)) != nil {
		return fmt.Errorf("want true or false, not %q", text)
	}
	return nil
}

// settingKeys returns every flag's name, both bare and under its command's section.
func settingKeys(root *cobra.Command) map[string]bool {
	keys := map[string]bool{}
	add := func(section *cobra.Command, flag *pflag.Flag) {
		if flag.Annotations[cobra.FlagSetByCobraAnnotation] == nil && flag.Name != "config" {
			keys[flag.Name] = true
			keys[section.Name()+"."+flag.Name] = true
		}
	}
	for _, section := range root.Commands() {
		root.PersistentFlags().VisitAll(func(flag *pflag.Flag) { add(section, flag) })
		visitFlags(section, func(_ *cobra.Command, flag *pflag.Flag) { add(section, flag) })
	}
	return keys
}

func sectionOf(cmd *cobra.Command) string {
	for cmd.HasParent() && cmd.Parent().HasParent() {
		cmd = cmd.Parent()
	}
	return cmd.Name()
}

func checkEnvironment(keys map[string]bool) error {
	// The last two belong to cobra's completion.
	known := map[string]bool{envName("config"): true, "HDTX_ACTIVE_HELP": true, "HDTX_COMPLETION_DESCRIPTIONS": true}
	for key := range keys {
		known[envName(key)] = true
	}
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if isSetting(name) && !known[name] {
			return fmt.Errorf("unknown variable %s: no command has such a setting", name)
		}
	}
	return nil
}

func readSettings(path string, keys map[string]bool) (*viper.Viper, error) {
	file := viper.New()
	if path == "" {
		return file, nil
	}
	extension := strings.ToLower(filepath.Ext(path))
	if !slices.Contains([]string{".yaml", ".yml", ".toml"}, extension) {
		return nil, fmt.Errorf("%s: the name of a settings file ends in .yaml, .yml or .toml", path)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	file.SetConfigType(extension[1:])
	if err := file.ReadConfig(bytes.NewReader(bytes.TrimPrefix(text, []byte("\ufeff")))); err != nil {
		var located interface{ Position() (line, column int) } // TOML's errors leave it out of their text.
		if errors.As(err, &located) {
			line, _ := located.Position()
			path = fmt.Sprintf("%s: line %d", path, line)
		}
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	for _, key := range slices.Sorted(slices.Values(file.AllKeys())) {
		emptySection := file.Get(key) == nil && keys[key+".log-level"]
		if !keys[key] && !emptySection {
			return nil, fmt.Errorf("%s: unknown key %q", path, key)
		}
	}
	return file, nil
}

// settingText writes a file's value as it would stand on the command line.
func settingText(value any) (string, error) {
	if list, ok := value.([]any); ok {
		items, err := cast.ToStringSliceE(list)
		return strings.Join(items, ","), err
	}
	return cast.ToStringE(value)
}
