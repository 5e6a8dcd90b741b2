//go:build unix

package main

import (
	"maps"
	"os"
	"slices"
	"syscall"

	ps "github.com/shirou/gopsutil/v4/process"
)

// A family is a process and its descendants, by id. It remembers those that it has
// seen, since nothing leads to a child whose parent has ended.
type family map[int32]*os.Process

// signal reports whether anyone was left to get sig.
func (f *family) signal(head *os.Process, sig os.Signal) bool {
	if *f == nil {
		*f = family{int32(head.Pid): head}
	}
	f.grow()
	maps.DeleteFunc(*f, func(_ int32, member *os.Process) bool { return member.Signal(sig) != nil })
	return len(*f) > 0
}

// grow passes over errors, which come from processes that end meanwhile.
func (f family) grow() {
	children := map[int32][]int32{}
	pids, _ := ps.Pids()
	for _, pid := range pids {
		if parent, err := (&ps.Process{Pid: pid}).Ppid(); err == nil {
			children[parent] = append(children[parent], pid)
		}
	}
	for parents := slices.Collect(maps.Keys(f)); len(parents) > 0; parents = parents[1:] {
		if f[parents[0]].Signal(syscall.Signal(0)) != nil {
			continue // its id may be another's by now
		}
		for _, pid := range children[parents[0]] {
			if f[pid] == nil {
				f[pid], _ = os.FindProcess(int(pid)) // never fails on Unix
				parents = append(parents, pid)
			}
		}
	}
}
