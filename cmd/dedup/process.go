package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"
)

// runProcess runs a command on this process's streams, and stops it when ctx ends.
// An error frees the key, so it comes only after the command's children have been stopped too.
func runProcess(ctx context.Context, argv []string, grace time.Duration) error {
	// The handler stays, so that a late signal does not cut off the record or the release.
	signals := make(chan os.Signal, 16)
	for _, sig := range forwarded {
		if !signal.Ignored(sig) { // as under nohup, which the command is to inherit
			signal.Notify(signals, sig)
		}
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // or a log line that nobody reads would end this process
	runtime.LockOSThread()                                  // on Linux, the command is killed when the thread that started it ends
	defer runtime.UnlockOSThread()

	p := newProcess(exec.Command(argv[0], argv[1:]...))
	p.Stdin, p.Stdout, p.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := p.Start(); errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitError{exitNotFound, err}
	} else if err != nil {
		return exitError{exitCannotExecute, err}
	}
	var failure error
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		failure = statusOf(p.Wait())
	}()
	for {
		select {
		case sig := <-signals:
			p.forward(sig)
		case <-ended:
			if failure != nil {
				p.stop(grace)
			}
			return failure
		case <-ctx.Done():
			p.stop(grace)
			<-ended
			return exitError{exitStopped, fmt.Errorf("%w; the command was stopped", context.Cause(ctx))}
		}
	}
}

func statusOf(err error) error {
	exit, ok := errors.AsType[*exec.ExitError](err)
	if !ok {
		return err
	}
	if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return commandFailed(exitSignal + int(status.Signal()))
	}
	return commandFailed(exit.ExitCode())
}
