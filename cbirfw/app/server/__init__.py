"""What lies between the browser and a session: Streamlit, the gate, and files on their way in or out."""
