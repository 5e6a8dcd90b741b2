package sim

// taskBugs are looked for in the seeds of tasks.
var taskBugs = []bug{
	{
		"task: open record expires", "internal/task/record.go",
		"return backend.Forever", "return min(backend.Forever, 10*time.Second)", tasksEnd,
	},
	{
		"task: some keys not listed", "internal/task/list.go",
		"if strings.HasPrefix(key, string(only)) &&", "if key < string(only)+\"x\" && strings.HasPrefix(key, string(only)) &&", tasksEnd,
	},
	{
		"task: accepted before it is stored", "task.go",
		"found, err := c.record.Create(ctx, offered)", "found, err := c.record.Create(ctx, offered)\nc.isAccepted = err != nil", tasksEnd,
	},
	{
		"task: another input taken", "task.go",
		"if !codec.SameInput(c.task.guard.config.codec, stored, c.input) {", "if false {", oneRequest,
	},
	{
		"task: outcome given though it is not stored", "task_attempt.go",
		"return unknownOutcome(storeErr) //", "return workErr //", oneOutcome,
	},
	{
		"task: closed record taken over", "internal/task/record.go",
		"for seen.IsOpen() {", "for seen.Exists {", staysClosed,
	},
	{
		"task: claim freed before the work ends", "task_attempt.go",
		"return c.perform(work)", "time.AfterFunc(time.Second, func() { _ = l.Release(ctx) })\nreturn c.perform(context.WithoutCancel(work))", oneAttempt,
	},
	{
		"task: stale holder writes on", "internal/task/attempt.go",
		"t.Owner == f.Owner && t.IsOpen()", "t.IsOpen()", stepsKept,
	},
	{
		"task: Cancel forgets a step that is only begun", "internal/task/record.go",
		"t.Steps = slices.Clone(t.Steps)",
		"t.Steps = slices.DeleteFunc(slices.Clone(t.Steps), func(s record.Step) bool { return !s.IsFinished() })", cancelTellsAll,
	},
	{
		"task: patch made for a value that does not stand", "internal/journal/copy.go",
		"patch.Pieces{value[:headSize], value[headSize:]}", "append(patch.Pieces{value[:headSize]}, like[1:]...)", stepsKept,
	},
	{
		"task: NoEffect not stored", "internal/journal/step.go",
		"j.steps.drop(name)\n\tj.changes++", "j.changes++", noEffectKept,
	},
	{
		"task move: accepted in the previous store alone", "internal/task/move.go",
		"\t}\n\treturn r.settlePair(ctx, p)", "merged, _ := p.merge()\nreturn merged, nil\n}\nreturn r.settlePair(ctx, p)", oneRequest,
	},
	{
		"task move: Peek answers without a repair", "task_list.go",
		"if r.Client.IsMoving() {", "if false {", staysClosed,
	},
	{
		"task move: new store's outcome beats the previous one's", "internal/task/move.go",
		"previous.ID != next.ID || !previous.IsOpen():", "previous.ID != next.ID || !previous.IsOpen() && next.IsOpen():", oneOutcome,
	},
	{
		"task move: previous store's task beats an accepted one", "internal/task/move.go",
		"case previous.ID != next.ID && !next.HasTwin:", "case false:", oneRequest,
	},
	{
		"task move: cancellation lacks the other copy's steps", "internal/task/move.go",
		"!lacksSteps {", "!lacksSteps || true {", cancelTellsAll,
	},
	{
		"task move: open copies not merged", "internal/task/move.go",
		"merged.Task = mergeOpen(previous.Task, next.Task)", "merged.Task = next.Task", stepsKept,
	},
	{
		"task move: copy outlives its twin and runs", "internal/task/move.go",
		"case !mayTwinHaveExpired:", "case !mayTwinHaveExpired || t.IsOpen():", staysClosed,
	},
	{
		"task move: left task stays out of step", "task_visit.go",
		"if seen.Copies != task.Different {", "if true {", nextDeploy,
	},
	{
		"task move: orphan not shown as an obstacle", "task_list.go",
		"task.Orphan:         CopiesDiffer,", "task.Orphan: CopiesOnlyNew,", nextDeploy,
	},
}
