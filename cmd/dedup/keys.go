package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/record"
)

type keyFlags struct {
	Key   string   `placeholder:"KEY" help:"The key, as it is given to Do or Once, or as a log prints it, such as shop:d:O_ixV8Qjju_lrkpm7Kgcaw."`
	Parts []string `name:"part" sep:"none" placeholder:"PART" help:"In place of --key: one part of dedup.Key(parts...). Repeat it for each, in order."`
}

const partsHelp = `The middleware and the consumers make these keys:

	--part http --part CALLER --part POST --part /path --part IDEMPOTENCY-KEY
	--part webhook --part SOURCE --part EVENT-ID
	--part grpc --part CALLER --part /package.Service/Method --part KEY
	--part mq --part CONSUMER --part STREAM-QUEUE-OR-TOPIC --part MESSAGE-ID
	--part watermill --part NAME --part HANDLER --part TOPIC --part MESSAGE-ID

With Everyone, the caller is urn:dedup:everyone. The path has no query, and its escapes are decoded but for %2F and %25. If several endpoints get one webhook event, the first has the key above; another path adds itself as a part, and another host its path and name. The key has no quotes. Write --part=-x for a part that starts with a dash. A lock can be named only as a log prints it. Tokens, states and the inbox's marks cannot be named. A task has keys of its own, so inspect needs its name in --task.`

func (k keyFlags) key() (string, error) {
	if (k.Key == "") == (k.Parts == nil) {
		return "", fmt.Errorf("%w: give either --key or --part", dedup.ErrInvalid)
	}
	if k.Parts != nil {
		return dedup.Key(k.Parts...), nil
	}
	return k.Key, nil
}

// open returns the key, and a Guard on the store that has it.
func (k keyFlags) open(ctx context.Context, c *cli, opts ...dedup.Option) (g *dedup.Guard, key string, err error) {
	key, err = k.key()
	if err != nil {
		return nil, "", err
	}
	g, err = c.openRecords(ctx, opts...)
	return g, key, err
}

// statusUnknown is for a key that stays taken because its work was cut short. Peek calls that done.
const statusUnknown = "unknown"

type keyReport struct {
	Status string `json:"status"`
	answer
	Steps     []stepReport `json:"steps,omitempty"`
	Final     *finalReport `json:"final,omitempty"`
	Encrypted bool         `json:"encrypted,omitempty"`
	Needs     string       `json:"needs,omitempty"` // to open what is encrypted
	failure
}

type finalReport struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// String quotes what the application wrote, so that none of it can act on a terminal.
func (r *keyReport) String() string {
	var text strings.Builder
	fmt.Fprintln(&text, r.Status)
	r.write(&text)
	writeSteps(&text, r.Steps)
	if r.Final != nil {
		fmt.Fprintf(&text, "  final %q: %q\n", r.Final.Code, r.Final.Message)
	}
	if r.Status == statusUnknown {
		fmt.Fprintln(&text, "  its work was cut short, and may or may not have taken effect")
	}
	if r.Encrypted {
		fmt.Fprintln(&text, "  its result or final error is encrypted")
		fmt.Fprintln(&text, "  opening it needs", r.Needs)
	}
	return text.String()
}

// find looks for key as an application gives it, and then as a log prints it. An application's own
// key could look like a stored one, so that sense goes first. isStored says in which sense the report is meant.
func (c *cli) find(ctx context.Context, g *dedup.Guard, key string) (found *keyReport, isStored bool, err error) {
	progress, err := dedup.Peek[[]byte](ctx, g, key)
	found, err = reportOf(key, progress, err)
	if err != nil || found.Status != string(dedup.StatusAbsent) || !record.IsStored(key) {
		return found, false, err
	}
	progress, err = g.PeekStored(ctx, key)
	stored, err := reportOf("", progress, err)
	if errors.Is(err, dedup.ErrInvalid) {
		const message = "dedup: this looks like a stored key, but is not that of a call, a task or a lock in the URL's namespace"
		c.logger().Warn(message, "namespace", g.Settings().Namespace)
		return found, false, nil
	}
	return stored, true, err
}

// reportOf is given the results of a Peek. key is empty if only the stored key is known.
func reportOf(key string, progress dedup.Progress[[]byte], err error) (*keyReport, error) {
	if progress.Status == "" {
		return nil, err
	}
	r := &keyReport{Status: string(progress.Status), answer: answerOf(key, progress, err)}
	if errors.Is(err, dedup.ErrEncrypted) {
		r.Encrypted = true
		r.Needs = neededToOpen(key == "")
	}
	if isCutShort(err) {
		r.Status = statusUnknown
	}
	r.Steps = reportOfSteps(progress.Steps)
	if final, ok := dedup.AsFinal(err); ok {
		r.Final = &finalReport{final.Code, final.Message}
	}
	return r, nil
}

func isCutShort(err error) bool {
	return errors.Is(err, dedup.ErrUnknownOutcome) && errors.Is(err, dedup.ErrNoResult)
}

type inspectCommand struct {
	keyFlags
	Task string `placeholder:"NAME" help:"The name of the task that has the key, as it is given to NewTask. Leave it out with a stored key."`
}

func (*inspectCommand) Help() string { return answerHelp + "\n\n" + partsHelp }

func (i *inspectCommand) execute(ctx context.Context, c *cli) (report, error) {
	encryption, err := encryptionOptions()
	if err != nil {
		return nil, err
	}
	g, key, err := i.open(ctx, c, encryption...)
	if err != nil {
		return nil, err
	}
	defer g.Close()
	found, err := i.find(ctx, c, g, key)
	if err != nil {
		return nil, err
	}
	return found, nil
}

func (i *inspectCommand) find(ctx context.Context, c *cli, g *dedup.Guard, key string) (*keyReport, error) {
	if i.Task == "" {
		found, _, err := c.find(ctx, g, key)
		return found, err
	}
	task, err := untypedTask(g, i.Task)
	if err != nil {
		return nil, err
	}
	progress, err := task.Peek(ctx, key)
	return reportOf(dedup.Key("task", i.Task, key), progress, err) // A task's key is never the middleware's, whatever its parts.
}

// untypedTask returns a task that is never run. Neither Peek's status nor Cancel depends on a task's types.
func untypedTask(g *dedup.Guard, name string) (*dedup.Task[[]byte, []byte], error) {
	return dedup.NewTask(g, name, func(context.Context, []byte) ([]byte, error) { return nil, errors.ErrUnsupported })
}

type forgetCommand struct{ keyFlags }

func (*forgetCommand) Help() string {
	return "Prints forgotten, or absent if there was no record. The steps of unfinished work are forgotten too. Running work cannot be forgotten: stop its process, and the key is free when its lease is over.\n\n" + partsHelp
}

func (f *forgetCommand) execute(ctx context.Context, c *cli) (report, error) {
	g, key, err := f.open(ctx, c)
	if err != nil {
		return nil, err
	}
	defer g.Close()
	// Forget alone would report success for a mistyped key.
	found, isStored, err := c.find(ctx, g, key)
	if err != nil {
		return nil, err
	}
	if found.Status == string(dedup.StatusAbsent) {
		return found, nil
	}
	forget := g.Forget
	if isStored {
		forget = g.ForgetStored
	}
	if err := forget(ctx, key); err != nil {
		return nil, err
	}
	return &keyReport{Status: "forgotten"}, nil
}
