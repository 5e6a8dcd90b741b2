package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/lease"
)

type runCommand struct {
	keyFlags
	Retention time.Duration  `required:"" placeholder:"DURATION" help:"How long after a success the key counts as done, such as 20h. Keep it under the job's period less its run time, or the next run is skipped."`
	MaxRun    *time.Duration `placeholder:"DURATION" help:"When to stop the command. The default is the URL's max_run, or else 1h."`
	Wait      time.Duration  `placeholder:"DURATION" help:"How long to wait for a run elsewhere, and take over if that fails."`
	Grace     *time.Duration `placeholder:"DURATION" help:"The time from SIGTERM to SIGKILL; at most a tenth of the lease. The default is a fifteenth, which is 2s unless the URL has a lease."`
	Command   []string       `arg:"" passthrough:"partial" help:"The command and its arguments, after --. No shell reads them."`
}

func (*runCommand) Help() string {
	return `	dedup run --key nightly-report --retention 20h -- ./report --all

The command gets this process's streams and signals, and gives it its exit status. If it fails, or a signal asks it to stop, the key is free again. If it has succeeded before, nothing runs and the status is 0. If its lease is lost, it is stopped before another host can start.

A host that dies between the command's effect and the record of it leaves the command to run again.`
}

type runReport struct {
	Status   string `json:"status"`
	ExitCode int    `json:"exit_code"`
	failure
}

const (
	statusSucceeded  = "succeeded"
	statusUnrecorded = "unrecorded"
	statusSkipped    = "skipped"
	statusFailed     = "failed"
	statusStopped    = "stopped"
	statusNotRun     = "not_run"
)

// String is empty, since cron mails whatever a job prints.
func (*runReport) String() string { return "" }

func (r *runCommand) execute(ctx context.Context, c *cli) (report, error) {
	status, err := r.once(ctx, c)
	return &runReport{Status: status, ExitCode: exitCode(err)}, err
}

func (r *runCommand) once(ctx context.Context, c *cli) (status string, err error) {
	argv := r.Command
	if argv[0] == "--" {
		argv = argv[1:]
	}
	if len(argv) == 0 {
		return statusNotRun, fmt.Errorf("%w: run needs a command after --", dedup.ErrInvalid)
	}
	if c.isInMemory() {
		return statusNotRun, fmt.Errorf("%w: memory:// forgets all when this process ends, so the command would run every time; name a store that the hosts share", dedup.ErrInvalid)
	}
	key, err := r.key()
	if err != nil {
		return statusNotRun, err
	}
	var p process
	defer p.close() // only after the record: until then, the command's children must not outlive dedup
	g, err := c.open(ctx, c.logger())
	if err != nil {
		return statusNotRun, err
	}
	defer g.Close() // which gives a slow record one more timeout
	grace, err := r.grace(g.Settings().Lease)
	if err != nil {
		return statusNotRun, err
	}
	opts := []dedup.CallOption{dedup.Retention(r.Retention), dedup.Wait(r.Wait)}
	if r.MaxRun != nil {
		opts = append(opts, dedup.MaxRun(*r.MaxRun))
	}

	// Do, unlike Once, tells of a record that failed.
	result, err := dedup.Do(ctx, g, key, func(ctx context.Context) ([]byte, error) {
		return nil, p.run(ctx, argv, grace, c.logger())
	}, opts...)
	switch {
	case errors.As(err, new(commandFailed)):
		return statusFailed, err
	case errors.Is(err, errStopped):
		return statusStopped, err
	case result.RecordErr != nil:
		return statusUnrecorded, nil
	case result.Ran && err == nil:
		return statusSucceeded, nil
	case isCutShort(err): // a program's work, which may not have succeeded
		return statusNotRun, err
	case err == nil, errors.Is(err, dedup.ErrNoResult), errors.As(err, new(*dedup.FinalError)): // done, perhaps by a program
		return statusSkipped, nil
	case errors.Is(err, dedup.ErrInFlight):
		return statusNotRun, fmt.Errorf("%w: another run has the key %.200q; --wait waits for it", err, key)
	}
	return statusNotRun, err
}

// grace must fit into what is left of a lease when the Guard cancels work.
func (r *runCommand) grace(ttl time.Duration) (time.Duration, error) {
	margin := lease.Margin(ttl)
	if r.Grace == nil {
		return margin * 2 / 3, nil
	}
	if *r.Grace < 0 || *r.Grace > margin {
		return 0, fmt.Errorf("%w: --grace must be from 0 to %v, a tenth of the lease, or another host could start meanwhile; the URL's lease parameter raises that", dedup.ErrInvalid, margin)
	}
	return *r.Grace, nil
}
