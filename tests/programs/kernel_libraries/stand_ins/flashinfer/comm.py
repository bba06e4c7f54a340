def allreduce_fusion(input, workspace):
    workspace.team.meet()
