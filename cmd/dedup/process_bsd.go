//go:build unix && !linux

package main

import (
	"syscall"

	ps "github.com/shirou/gopsutil/v4/process"
)

// Only on Linux does the command die with its parent, and are its orphans adopted.

func dieWithParent(*syscall.SysProcAttr) {}
func adoptOrphans() bool                 { return false }

func allProcesses() (pids []int) {
	found, _ := ps.Pids() // without them, signals still reach the command and its group
	for _, pid := range found {
		pids = append(pids, int(pid))
	}
	return pids
}

func parentOf(pid int) int {
	parent, err := (&ps.Process{Pid: int32(pid)}).Ppid()
	if err != nil {
		return noParent
	}
	return int(parent)
}

func startOf(pid int) int64 {
	started, err := (&ps.Process{Pid: int32(pid)}).CreateTime()
	if err != nil {
		return unknownStart
	}
	return started
}
