class Worker:
    def __init__(self, model):
        self.model = model

    def execute_model(self, scheduler_output):
        if scheduler_output.total_num_scheduled_tokens:
            self.model()
