package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/conformance"
	"github.com/dedup/dedup/internal/param"
)

type checkCommand struct {
	Slack time.Duration `placeholder:"DURATION" help:"How late a record may expire. The default is 3.5s on etcd, and 10ms elsewhere."`
}

func (*checkCommand) Help() string {
	return `Runs the conformance suite: about 13,000 calls, up to 16 at a time. It writes only keys that start with "conformance-", and deletes them or lets them expire within an hour, so the store may be in use. Its user needs the right to those keys.

It tests a healthy store, not a failover. A risky setting is reported, and does not fail the check. During a move, each of the two stores is checked alone.`
}

// openTimeout limits each connection to the store, and its audit.
const openTimeout = 30 * time.Second

var (
	errCheckFailed = exitError{exitCheckFailed, errors.New("the store did not keep every guarantee")}

	quiet = slog.New(slog.DiscardHandler) // the findings come with the report
)

type checkReport struct {
	Backend  string        `json:"backend"`
	Findings []string      `json:"findings"`
	Checks   []checkResult `json:"checks"`
	Passed   int           `json:"passed"`
	Failed   int           `json:"failed"`
	Previous *checkReport  `json:"previous,omitempty"`
	failure
}

type checkResult struct {
	Name    string  `json:"name"`
	Seconds float64 `json:"seconds"`
	failure
}

func (r *checkReport) String() string {
	var text strings.Builder
	for _, finding := range r.Findings {
		fmt.Fprintln(&text, "risk:", finding)
	}
	fmt.Fprintf(&text, "%s: %d passed, %d failed\n", r.Backend, r.Passed, r.Failed)
	if r.Previous != nil {
		fmt.Fprint(&text, "The previous store:\n", r.Previous)
	}
	return text.String()
}

func (r *checkReport) add(result conformance.Result) {
	entry, verdict := checkResult{Name: result.Name, Seconds: result.Duration.Seconds()}, "ok"
	if result.Err == nil {
		r.Passed++
	} else {
		r.Failed++
		entry.Error, verdict = result.Err.Error(), "FAIL"
	}
	r.Checks = append(r.Checks, entry)
	fmt.Fprintln(stderr, strings.TrimSpace(fmt.Sprintf("%-4s %-22s %5.1fs  %s", verdict, entry.Name, entry.Seconds, entry.Error)))
}

func (check *checkCommand) execute(ctx context.Context, c *cli) (report, error) {
	// This tries the URL as an application would.
	g, err := c.open(ctx, quiet)
	if err != nil {
		return nil, err
	}
	defer g.Close()
	r, err := check.run(ctx, c.URL, g.Ping)
	if r == nil {
		return nil, err
	}
	if previous, isMoving := c.previousURL(); isMoving && (err == nil || errors.Is(err, errCheckFailed)) {
		fmt.Fprintln(stderr, "The previous store:")
		var ofPrevious error
		r.Previous, ofPrevious = check.run(ctx, previous, g.Ping)
		err = cmp.Or(err, ofPrevious)
	}
	return r, err
}

// run checks the one store that url names.
func (check *checkCommand) run(ctx context.Context, url string, ping func(context.Context) error) (*checkReport, error) {
	open := func(ctx context.Context) (backend.Store, error) { return openStore(ctx, url) }
	store, err := open(ctx)
	if err != nil {
		return nil, exitError{exitUnavailable, err}
	}
	defer store.Close()
	if inProcess, ok := store.(*memory.Store); ok {
		open = func(context.Context) (backend.Store, error) { return inProcess.Share(), nil }
	}

	r := &checkReport{Backend: store.(backend.Namer).Name(), Findings: audit(ctx, store)}
	slack := 10 * time.Millisecond
	if r.Backend == "etcd" {
		slack = 3500 * time.Millisecond
	}
	if err := tryWrite(ctx, store); err != nil {
		return r, exitError{exitUnavailable, fmt.Errorf("cannot write a key that starts with conformance-: %w", err)}
	}

	// The running check goes on to its end, where it deletes what would last for long. A second signal does not wait.
	interrupted, stopListening := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stopListening()
	context.AfterFunc(interrupted, stopListening)
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	err = conformance.Check(running, conformance.Config{Open: open, Slack: cmp.Or(check.Slack, slack), Progress: func(result conformance.Result) {
		r.add(result)
		switch {
		case interrupted.Err() != nil:
			stop(context.Cause(interrupted))
		case errors.Is(result.Err, backend.ErrFull):
			stop(exitError{exitUnavailable, result.Err}) // A full store still answers a Ping, and has broken no guarantee.
		case result.Err != nil:
			if err := ping(ctx); err != nil {
				stop(err) // a store that is down has broken no guarantee
			}
		}
	}})
	switch {
	case running.Err() != nil:
		return r, context.Cause(running)
	case r.Failed > 0:
		return r, errCheckFailed
	case err != nil:
		return nil, err
	}
	return r, nil
}

func openStore(ctx context.Context, url string) (backend.Store, error) {
	u, err := backend.ParseURL(url)
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(u.Params, func(name, _ string) bool { return slices.Contains(param.All, name) })
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	return u.Open(ctx, quiet)
}

func tryWrite(ctx context.Context, store backend.Store) error {
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	key, value := "conformance-"+rand.Text(), []byte("probe")
	_, err := store.Create(ctx, key, value, time.Minute)
	if err == nil {
		_, err = store.Delete(ctx, key, value)
	}
	return err
}

func audit(ctx context.Context, store backend.Store) []string {
	risks := []string{} // for JSON
	auditor, ok := store.(backend.Auditor)
	if !ok {
		return risks
	}
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	findings, err := auditor.Audit(ctx)
	for _, finding := range findings {
		risks = append(risks, finding.Risk)
	}
	if err != nil {
		risks = append(risks, "the server's settings could not be read: "+err.Error())
	}
	return risks
}
