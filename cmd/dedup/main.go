// Dedup checks a store, runs a command once across hosts, inspects or forgets a key,
// and lists or cancels tasks. Run `dedup --help`, or see docs/reference/cli.md.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"regexp"

	"github.com/alecthomas/kong"
	"github.com/redis/go-redis/v9/logging"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend"
	_ "github.com/dedup/dedup/backend/all"
	"github.com/dedup/dedup/internal/param"
)

const description = `Stops the same work from taking effect twice.

The store's URL is redis://host:6379, etcd://host:2379, zk://host:2181, postgres://host/db or mysql://host/db. On one host, sqlite:///var/lib/shop/dedup.db needs no server. Give it the same parameters as your application does, such as ?namespace=shop.

Exit codes:
	0    success
	1    check: a guarantee failed; list --check-move: the previous store is still needed
	64   a wrong flag, key or URL
	65   cancel: too late, the task has finished
	66   cancel: no task has that key
	69   the store is unavailable
	70   another error, such as an unreadable record
	75   the key's work is running elsewhere
	124  run: the command was stopped, at --max-run or a lost lease
	126  run: the command cannot be executed
	127  run: the command was not found

Otherwise run exits as its command did, or with 128 plus the number of a signal that stopped it.`

type cli struct {
	URL     string           `env:"DEDUP_URL" placeholder:"URL" help:"The store. Prefer the variable if it has a password."`
	JSON    bool             `help:"Report as one JSON object; for run, on standard error."`
	Version kong.VersionFlag `help:"Print the version."`

	Check   checkCommand   `cmd:"" help:"Test the guarantees on your own deployment, and report risky settings."`
	Run     runCommand     `cmd:"" help:"Run a command unless it has succeeded under the same key, on any host."`
	Inspect inspectCommand `cmd:"" help:"Say whether a key's work is absent, running, unfinished, done or of unknown outcome, and show its steps or its HTTP status."`
	Forget  forgetCommand  `cmd:"" help:"Delete a key's record, so that its work can run again."`
	List    listCommand    `cmd:"" help:"Show the unfinished tasks, oldest first."`
	Cancel  cancelCommand  `cmd:"" help:"Close an unfinished task, and show the steps that it has begun. Nothing is refunded."`
}

// A report is what a command has to say, as text or as JSON.
type report interface {
	fmt.Stringer
	setError(message string)
}

type failure struct {
	Error string `json:"error,omitempty"`
}

func (f *failure) setError(message string) { f.Error = message }
func (f *failure) String() string          { return "" }

// A command returns a report if it got far enough to have one, also beside an error.
type command interface {
	execute(ctx context.Context, c *cli) (report, error)
}

func main() {
	superviseIfAsked()
	logging.Disable() // go-redis would repeat the errors that are reported here
	var c cli
	args := os.Args[1:]
	if len(args) == 0 {
		args = []string{"--help"}
	}
	parsed, err := newParser(&c).Parse(args)
	if err != nil {
		fmt.Fprintf(stderr, "dedup: %s; see dedup --help\n", usageMessage(err))
		os.Exit(exitUsage)
	}
	chosen := parsed.Selected().Target.Addr().Interface().(command)
	out := stdout
	if chosen == &c.Run {
		out = stderr // standard output is its command's
	}
	r, err := chosen.execute(context.Background(), &c)
	c.print(out, r, err)
	os.Exit(exitCode(err))
}

func (c *cli) print(out io.Writer, r report, err error) {
	if r == nil {
		r = &failure{}
	}
	if c.JSON {
		if err != nil {
			r.setError(err.Error())
		}
		_ = json.NewEncoder(out).Encode(r) // there is nowhere left to report to
		return
	}
	fmt.Fprint(out, r)
	if err != nil && !errors.As(err, new(commandFailed)) {
		fmt.Fprintln(stderr, prefixed(err.Error()))
	}
}

func prefixed(message string) string {
	return regexp.MustCompile(`^(dedup: )?`).ReplaceAllString(message, "dedup: ")
}

func (c *cli) logger() *slog.Logger {
	if c.JSON {
		return slog.New(slog.NewJSONHandler(stderr, nil))
	}
	return slog.New(slog.NewTextHandler(stderr, nil))
}

func (c *cli) isInMemory() bool {
	u, err := backend.ParseURL(c.URL)
	return err == nil && u.Scheme == "memory"
}

// previousURL returns the store that a move leaves, if the URL has one.
func (c *cli) previousURL() (url string, isMoving bool) {
	u, err := backend.ParseURL(c.URL)
	if err != nil {
		return "", false
	}
	url, isMoving = u.Params[param.Previous]
	return url, isMoving
}

// openRecords is open for a command that looks for what an application has stored.
func (c *cli) openRecords(ctx context.Context, opts ...dedup.Option) (*dedup.Guard, error) {
	if err := c.checkFileExists(); err != nil {
		return nil, err
	}
	g, err := c.open(ctx, c.logger(), opts...)
	if err == nil && c.isInMemory() {
		c.logger().Warn("dedup: memory:// starts empty, and forgets all when this process ends")
	}
	return g, err
}

// checkFileExists keeps a search from making a SQLite store. With a mistyped path every key
// would look absent, and a file that root had made would lock the application out.
func (c *cli) checkFileExists() error {
	u, err := backend.ParseURL(c.URL)
	_, isMoving := c.previousURL()
	isOneFile := err == nil && u.Scheme == "sqlite" && !isMoving
	if !isOneFile {
		return nil
	}
	if _, err := os.Stat(u.Path); errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("%w: %s does not exist, so the path is wrong or nothing has used this store yet", dedup.ErrInvalid, u.Path)
	}
	return nil
}

func (c *cli) open(ctx context.Context, log *slog.Logger, opts ...dedup.Option) (*dedup.Guard, error) {
	if c.URL == "" {
		return nil, fmt.Errorf("%w: name the store with --url or DEDUP_URL, such as redis://localhost:6379", dedup.ErrInvalid)
	}
	return dedup.Open(ctx, c.URL, append(opts, dedup.WithLogger(log))...)
}
